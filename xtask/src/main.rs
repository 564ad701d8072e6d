//! Build, test and demo tasks: `cargo xtask TASK`.

mod apt;
mod kernels;
mod shell;
mod tools;

use anyhow::{Result, bail};

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match arguments.split_first() {
        Some((task, names)) if task == "tools" => tools::install(names).map(drop),
        Some((task, _)) if task == "kernels" => {
            for name in kernels::names() {
                println!("{}", kernels::Kernel::fetch(&name)?.image()?.display());
            }
            Ok(())
        }
        _ => bail!("usage: cargo xtask tools [NAME...]"),
    }
}
