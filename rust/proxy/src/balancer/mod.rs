//! Load balancing over a connector's origins, for HTTP requests and passthrough connections alike.

mod connect_checks;
mod pool;
mod retry;

pub use self::connect_checks::ConnectChecks;
pub use self::pool::Pool;
pub use self::retry::RetryState;
