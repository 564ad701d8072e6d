//! The proxy as its clients and servers see it.

mod ends;
mod evasion;
mod faults;
mod grants;
mod listener;
mod passage;
mod pressure;
mod refusals;
mod stateless;
mod tasks;
mod tls;
mod upstream;
