//! Where this process is on the network, as its way to the store shows.

use std::collections::HashMap;

use rankgroups_core::checkin::Route;

use crate::{net, sys};

#[derive(Debug, Default)]
pub struct Location {
    /// The host of the job's store, as it was given, if that is a `TCPStore`.
    host: Option<String>,
    /// Whether gloo is to listen where torch would have it, if other hosts can reach that.
    follows_torch: bool,
    /// The numeric address at which the store was reached.
    store_address: Option<String>,
    /// This host's address on the route to the store; empty if there is none.
    source: Option<String>,
    torchs_address: Option<Option<String>>,
    by_interface: HashMap<String, String>,
}

impl Location {
    pub fn new(host: Option<String>, follows_torch: bool) -> Self {
        Self {
            host,
            follows_torch,
            ..Self::default()
        }
    }

    pub(crate) fn reached_at(&mut self, address: String) {
        (self.store_address, self.source) = (Some(address), None);
    }

    /// This host's address on the route to the store; empty if there is none.
    pub fn source(&mut self) -> String {
        if self.source.is_none() {
            let resolved = || Some(net::resolve(self.host.as_ref()?).ok()?.swap_remove(0));
            let mut address = self.store_address.clone().or_else(resolved);
            if let Some(any @ ("0.0.0.0" | "::")) = address.as_deref() {
                address = net::source_for(any).ok();
            }
            self.route_to(address);
        }
        self.source.clone().unwrap_or_default()
    }

    fn route_to(&mut self, address: Option<String>) {
        let source = address.as_ref().and_then(|to| net::source_for(to).ok());
        (self.store_address, self.source) = (address, Some(source.unwrap_or_default()));
    }

    /// Where gloo is to listen if no interface is named; empty to leave that to torch.
    pub(crate) fn gloo_address(&mut self) -> String {
        let torchs = self.follows_torch.then(|| self.torchs_address()).flatten();
        torchs.unwrap_or_else(|| self.source())
    }

    fn torchs_address(&mut self) -> Option<String> {
        let known = self.torchs_address.get_or_insert_with(net::torchs_address);
        known.clone()
    }

    /// `address` is the one that gloo was given, or else empty.
    pub(crate) fn is_gloo_on_loopback(&mut self, address: &str, interface: Option<&str>) -> bool {
        match (interface, address) {
            (Some(_), _) => net::is_loopback(&self.listening_address(interface)),
            (None, "") => self.torchs_address().is_none(),
            (None, address) => net::is_loopback(address),
        }
    }

    /// Where our own ports are: on gloo's network. Empty if there is no such address.
    pub fn listening_address(&mut self, interface: Option<&str>) -> String {
        let Some(name) = interface else {
            return self.gloo_address();
        };
        let look_up = || sys::ipv4_of(name).map_or(String::new(), |found| found.to_string());
        let known = self.by_interface.entry(name.into());
        known.or_insert_with(look_up).clone()
    }

    /// The store's address, if it was reached over a network.
    pub fn remote_store(&self) -> Option<String> {
        (self.store_address.clone()).filter(|address| !net::is_loopback(address))
    }

    pub(crate) fn route(&self, gloo_address: &str) -> Route {
        match net::is_loopback(gloo_address) {
            true => Route::Loopback,
            false => self.remote_store().map_or(Route::Fixed, Route::Network),
        }
    }

    /// Takes `address` as the store's, if this process reached it over loopback, or by a name that
    /// has that address too. Without one, it leaves gloo's address to torch. Returns whether the
    /// route then leaves loopback.
    pub fn rebind(&mut self, address: Option<String>) -> bool {
        let source = self.source();
        if !source.is_empty() && (net::is_loopback(&source) || self.is_also_at(&address)) {
            self.route_to(address);
        }
        !self.source.as_deref().is_some_and(net::is_loopback)
    }

    fn is_also_at(&self, address: &Option<String>) -> bool {
        let (Some(host), Some(other)) = (&self.host, address) else {
            return false;
        };
        *address != self.store_address && net::resolve(host).is_ok_and(|all| all.contains(other))
    }
}
