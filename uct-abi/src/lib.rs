//! UCX's types and symbols, and what differs between its releases.
