//! The proxy as its clients and servers see it.

mod ends;
mod faults;
mod refusals;
