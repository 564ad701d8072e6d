//! The folder of records. Like the pins, it lasts until the next boot.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use guard_common::DomainId;

use crate::record::Record;
use guard_host::ebpf::RUN_DIR;
use guard_os::state::{create_private_dir, remove_if_there};

fn folder() -> PathBuf {
    Path::new(RUN_DIR).join("domains")
}

fn path(record: &Record) -> PathBuf {
    folder().join(format!("{}.json", record.id))
}

fn naming(path: &Path) -> impl Fn(io::Error) -> io::Error {
    move |error| io::Error::other(format!("{}: {error}", path.display()))
}

pub(super) fn read_all() -> io::Result<BTreeMap<DomainId, Record>> {
    create_private_dir(&folder())?;
    let mut records = BTreeMap::new();
    for entry in folder().read_dir()? {
        let path = entry?.path();
        if path
            .extension()
            .is_some_and(|extension| extension == "json")
        {
            let record = std::fs::read(&path)
                .and_then(|text| Record::parse(&text))
                .map_err(naming(&path))?;
            records.insert(record.id, record);
        }
    }
    Ok(records)
}

pub(super) fn save(record: &Record) -> io::Result<()> {
    let (path, text) = (path(record), serde_json::to_vec(record)?);
    let unfinished = path.with_extension("new");
    let written = create_private_dir(&folder()).and_then(|()| std::fs::write(&unfinished, text));
    written
        .and_then(|()| std::fs::rename(unfinished, &path))
        .map_err(naming(&path))
}

pub(super) fn delete(record: &Record) -> io::Result<()> {
    remove_if_there(&path(record))
}
