//! UCT and UCP for the project's tools, tests and benchmarks.
