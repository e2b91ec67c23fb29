//! Generates the stubs with tonic. protox parses the contracts, so protoc need not be installed.

use std::{error::Error, fs};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=../../proto");
    let files = fs::read_dir("../../proto/hailwire/v1")?
        .map(|entry| entry.map(|entry| entry.path()))
        .collect::<Result<Vec<_>, _>>()?;
    tonic_prost_build::configure()
        .build_server(false)
        .compile_fds(protox::compile(files, ["../../proto"])?)?;
    Ok(())
}
