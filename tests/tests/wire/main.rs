//! The proxy as its clients and servers see it.

mod answers;
mod approval;
mod ends;
mod evasion;
mod faults;
mod grants;
mod listener;
mod order;
mod passage;
mod pressure;
mod refusals;
mod results;
mod stateless;
mod tasks;
mod tls;
mod upstream;
