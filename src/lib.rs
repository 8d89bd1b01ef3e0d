//! The srd transport for UCX on AWS EFA.
