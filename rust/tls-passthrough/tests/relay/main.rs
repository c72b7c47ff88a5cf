//! Integration tests of the relay, over real sockets.

mod hello;
mod hellos;
mod passthrough;
mod routing;
mod support;
