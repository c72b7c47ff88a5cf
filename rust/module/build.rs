use std::env;
use std::path::Path;

const EXPORTS: &str = "src/ffi/exports.rs";

fn main() {
    // nginx closes its Lua state, and so the library, while the library's threads still run.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    println!("cargo::rerun-if-changed={EXPORTS}");

    // LuaJIT's `ffi.cdef` has no preprocessor.
    let config = cbindgen::Config {
        language: cbindgen::Language::C,
        no_includes: true,
        usize_is_size_t: true,
        documentation: false,
        export: cbindgen::ExportConfig {
            item_types: vec![cbindgen::ItemType::Structs, cbindgen::ItemType::Functions],
            ..Default::default()
        },
        ..Default::default()
    };
    let bindings = cbindgen::Builder::new()
        .with_config(config)
        .with_src(EXPORTS)
        .generate();
    let output_directory = env::var_os("OUT_DIR").expect("cargo sets OUT_DIR");
    bindings
        .expect("the exports parse")
        .write_to_file(Path::new(&output_directory).join("exports.h"));
}
