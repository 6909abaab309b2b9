//! The requests about the cluster as a whole.
