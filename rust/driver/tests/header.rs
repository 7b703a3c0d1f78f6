//! Generates `csrc/abi.h`, which is committed because users compile it without cargo.

use cbindgen::{Builder, Config};

const HEADER: &str = "../../csrc/abi.h";

#[test]
fn the_cxx_header_is_what_the_rust_declarations_generate() {
    let config = Config::from_file("cbindgen.toml").unwrap();
    let builder = Builder::new().with_config(config).with_src("src/abi.rs");
    let has_changed = builder.generate().unwrap().write_to_file(HEADER);
    assert!(
        !has_changed,
        "{HEADER} was out of date, and has been written anew"
    );
}
