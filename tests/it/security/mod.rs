//! Users, permissions and TLS.
