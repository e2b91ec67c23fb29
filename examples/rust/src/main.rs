pub mod pb { tonic::include_proto!("hailwire.v1"); } fn main(){}
