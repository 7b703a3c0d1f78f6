//! The value that holds a rank's addresses.

use fastrand::Rng;
use rankgroups_core::addresses::{pack, unpack};

#[test]
fn addresses_come_back_whole_or_not_at_all() {
    let mut rng = Rng::with_seed(1);
    for _ in 0..500 {
        let mut value = || {
            let runs = (0..rng.u8(..6)).map(|_| vec![rng.u8(..2); rng.usize(..600)]);
            runs.flatten().collect::<Vec<u8>>()
        };
        let entries = vec![(b"a/0/1".to_vec(), value()), (Vec::new(), value())];
        let mut packed = pack(entries.iter().map(|(key, value)| (&key[..], &value[..])));
        assert_eq!(unpack(&[&packed[..], b"more"].concat()), Some(entries));
        let index = rng.usize(..packed.len());
        assert_eq!(unpack(&packed[..index]), None);
        packed[index] ^= 1 << rng.u8(..8);
        assert_eq!(unpack(&packed), None);
    }
}
