//! The names by which a process finds the device and its fabric.

/// File name of the library to preload.
pub const LIBRARY: &str = "libefa_sim.so";
/// Name of the device's thread, as in `/proc/PID/task/*/comm`.
pub const THREAD_NAME: &str = "efa-sim";
/// The variable that holds the fabric's directory.
pub const FABRIC_VARIABLE: &str = "EFA_SIM_FABRIC";
/// The variable that holds the number of the process's host.
pub const HOST_VARIABLE: &str = "EFA_SIM_HOST";
