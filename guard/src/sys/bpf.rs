//! Raw `bpf` calls.
