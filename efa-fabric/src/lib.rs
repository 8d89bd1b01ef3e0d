//! Creates and controls a fabric of software EFA devices.
