//! The roll calls before a lazy NCCL communicator's inits.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use rankgroups_core::checkin::{Keys, Request};
use rankgroups_core::{Members, digest};

use crate::{Session, lock};

pub struct FirstUse {
    /// The roll call of all the communicator's members.
    request: Request,
    /// A handle that the program keeps must not keep the stores of a world that it has destroyed.
    session: Weak<Session>,
    /// How many roll calls each pair has had, and under the empty text all members together.
    counts: Mutex<HashMap<String, u64>>,
}

impl FirstUse {
    pub fn new(request: Request, session: &Arc<Session>) -> Self {
        Self {
            request,
            session: Arc::downgrade(session),
            counts: Mutex::default(),
        }
    }

    /// The next roll call and its key, unless the world has gone. `prefix` is that of the
    /// communicator's keys. `pair` is empty, or names two group ranks as `1:3`.
    pub fn next(&self, prefix: &str, pair: &str) -> Option<(Request, String, Arc<Session>)> {
        let (session, mut request) = (self.session.upgrade()?, self.request.clone());
        let number = *(lock(&self.counts).entry(pair.into()))
            .and_modify(|count| *count += 1)
            .or_default();
        let key = format!("first-use-{:016x}-{pair}-{number}", digest(prefix));
        let epoch = *lock(&session.epoch);
        request.keys = epoch.map_or(Keys::new(&key), |epoch| Keys::in_world(epoch, &key));
        if !pair.is_empty() {
            let indices = pair.split(':').filter_map(|index| index.parse().ok());
            let ranks = Vec::from_iter(indices.map(|index| request.members.at(index)));
            request.members = Members::Listed(ranks.into());
        }
        Some((request, key, session))
    }
}
