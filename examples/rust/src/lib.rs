//! The stubs that build.rs generates.

tonic::include_proto!("hailwire.v1");
