//! A software EFA device beneath stock rdma-core.
