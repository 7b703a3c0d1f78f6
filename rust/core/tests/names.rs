//! Names are embedded in compiled graphs: these vectors must never change.

use rankgroups_core::group_name;

#[test]
fn golden_vectors() {
    let many: Vec<u32> = (0..1024).collect();
    let vectors: [(&[u32], u64, &str); 6] = [
        (&[0], 0, "rg_df3f619804a92fdb4057192dc43dd748_0"),
        (&[0, 1], 0, "rg_01acecb507abfe1a354aa8064f4af5d3_0"),
        (&[0, 1], 1, "rg_01acecb507abfe1a354aa8064f4af5d3_1"),
        (&[3, 1, 2], 7, "rg_4636993d3e1da4e9d6b8f87b79e8f7c6_7"),
        (&many, 0, "rg_c89db7222126863309183fc023c7091f_0"),
        (
            &[0, 16_777_215],
            1 << 40,
            "rg_b2a53c0455454d643e3e55764123c5d0_1099511627776",
        ),
    ];
    for (ranks, occurrence, name) in vectors {
        assert_eq!(group_name(ranks, occurrence), name);
    }
}
