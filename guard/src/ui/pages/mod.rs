//! The console's pages, and the actions of their forms.
//!
//! A form names its action in `data-do`, or in `data-go` the page that its fields filter. The
//! script patches a fetched page into the one that is shown, matching elements by their ids.

mod builder;
mod grants;
mod history;
mod host;
mod live;
mod openings;
mod review;
mod tool_rules;
mod tools;
mod trial;

use std::collections::{BTreeSet, HashMap, hash_map::Entry};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, bail};
use maud::{DOCTYPE, Markup, html};

use super::draft::Draft;
use super::form::{Done, Form};
use super::rules;
use super::widgets::{Tone, lines, note};
use crate::console::{Overview, queued_calls};
use guard_os::state::StateDir;
use guard_policy::Source;
use guard_store::grants::{Grant, Registry};
use guard_types::sync::lock;

const MAX_DIAGNOSTICS: usize = 50;

/// What the pages share.
pub struct Console {
    pub state: StateDir,
    /// All that the builder may open: the file that the command named, and the policies of guards
    /// and grants. No page can name another.
    files: Mutex<BTreeSet<PathBuf>>,
    drafts: Mutex<Drafts>,
}

#[derive(Default)]
struct Drafts {
    current: PathBuf,
    open: HashMap<PathBuf, Draft>,
}

impl Console {
    /// With no `file`, the builder opens a running guard's policy, or else `policy.yaml`.
    pub async fn open(state: &StateDir, file: Option<PathBuf>) -> Result<Arc<Self>> {
        let console = Self {
            state: state.clone(),
            files: Mutex::default(),
            drafts: Mutex::default(),
        };
        let guards = console.overview().await?.guards;
        let running = guards
            .into_iter()
            .find_map(|guard| guard.proxy?.policy_file);
        let is_named = file.is_some();
        let file = std::path::absolute(file.or(running).unwrap_or_else(|| "policy.yaml".into()))?;
        lock(&console.files).insert(file.clone());
        lock(&console.drafts).current = file;
        if is_named {
            console.with_draft(|_| Ok(()))?;
        }
        Ok(Arc::new(console))
    }

    pub async fn page(self: &Arc<Self>, name: &str, form: Form) -> Markup {
        let page = match name {
            "live" => live::page(self).await,
            "review" => review::page(self).await,
            "tools" => self.off_thread(form, tools::list).await,
            "tool" => self.off_thread(form, tools::page).await,
            "builder" => self.off_thread(form, builder::page).await,
            "history" => self.off_thread(form, history::list).await,
            "call" => self.off_thread(form, history::call).await,
            _ => Err(anyhow::anyhow!("there is no such page")),
        };
        page.unwrap_or_else(|why| {
            html! {
                h1 { "This page cannot be shown" }
                (note(Tone::Bad, lines(&format!("{why:#}"))))
            }
        })
    }

    pub async fn act(self: &Arc<Self>, name: &str, form: Form) -> Result<Done> {
        let action: fn(&Self, &Form) -> Result<Done> = match name {
            "approve" | "deny" | "allow" | "revoke" | "resume" | "end" => {
                return live::act(&self.state, name, &form).await;
            }
            "open-in-sandbox" => return openings::act(&self.state, true, &form).await,
            "close-in-sandbox" => return openings::act(&self.state, false, &form).await,
            "save" => return review::save(self, form).await,
            "issue" => grants::issue,
            "remove-grant" => grants::remove,
            "recommend" => tools::recommend,
            "try" => trial::try_call,
            "replay" => trial::replay,
            "merge" => review::merge,
            "open" => Self::switch_file,
            "text" => |console, form| {
                console.with_draft(|draft| {
                    draft.take_typed(form.get("base"), form.get("text"));
                    Ok(Done::default())
                })
            },
            "edit" => |console, form| {
                let said = console.with_draft(|draft| rules::apply(draft, form))?;
                Ok(said.map_or_else(Done::default, Done::saying))
            },
            "discard" => |console, _| {
                (console.with_draft(Draft::discard))
                    .map(|()| Done::saying("The draft is discarded."))
            },
            _ => bail!("there is no such action"),
        };
        let may_switch = name == "open";
        self.off_thread(form, move |console, form| {
            // A page names the file whose draft it shows.
            let current = lock(&console.drafts).current.clone();
            let is_meant = form
                .all("draft")
                .all(|file| current.to_string_lossy() == file);
            anyhow::ensure!(
                is_meant || may_switch,
                "another page has opened another file"
            );
            action(console, form)
        })
        .await
    }

    pub async fn calls_waiting(&self) -> usize {
        queued_calls(&self.state)
            .await
            .map_or(0, |calls| calls.len())
    }

    /// For work that reads files or takes time, so that the approvals stay within reach meanwhile.
    async fn off_thread<T: Send + 'static>(
        self: &Arc<Self>,
        form: Form,
        work: impl FnOnce(&Self, &Form) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let console = self.clone();
        tokio::task::spawn_blocking(move || work(&console, &form)).await?
    }

    /// It also notes the policy files that are in use.
    async fn overview(&self) -> Result<Overview> {
        let overview = Overview::gather(&self.state).await?;
        let guards = overview.guards.iter();
        let of_guards = guards.filter_map(|guard| guard.proxy.as_ref()?.policy_file.clone());
        let grants = self.grants().ok().flatten().into_iter().flatten();
        let of_grants = grants.filter_map(|grant| match grant.policy? {
            Source::File(file) => Some(file),
            Source::Preset(_) => None,
        });
        lock(&self.files).extend(of_guards.chain(of_grants));
        Ok(overview)
    }

    /// `None` if none was ever issued.
    fn grants(&self) -> Result<Option<Vec<Grant>>> {
        Ok(Registry::new(&self.state)
            .current()?
            .map(|grants| grants.to_vec()))
    }

    fn files(&self) -> Vec<PathBuf> {
        lock(&self.files).iter().cloned().collect()
    }

    fn known_file(&self, name: &str) -> Result<PathBuf> {
        let known = self
            .files()
            .into_iter()
            .find(|file| file.to_string_lossy() == name);
        known.context("the console opens only the policies in use, and the file named with -c")
    }

    /// The other file's draft is kept.
    fn switch_file(&self, form: &Form) -> Result<Done> {
        lock(&self.drafts).current = self.known_file(form.get("file"))?;
        Ok(Done::default())
    }

    fn with_draft<T>(&self, work: impl FnOnce(&mut Draft) -> Result<T>) -> Result<T> {
        let Drafts { current, open } = &mut *lock(&self.drafts);
        work(match open.entry(current.clone()) {
            Entry::Occupied(draft) => draft.into_mut(),
            Entry::Vacant(place) => place.insert(Draft::open(&self.state, current)?),
        })
    }
}

/// All that is served before a session is open. It holds nothing of the host.
pub fn shell() -> Markup {
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { "guard" }
                link rel="icon" href="/icon.svg";
                link rel="stylesheet" href="/console.css";
                script type="module" src="/console.js" {}
            }
            body {
                header.top {
                    a.brand href="#/live" { img src="/icon.svg" alt="" width="22" height="22"; "guard" }
                    nav #nav aria-label="Sections" {
                        a href="#/live" data-pages="live" {
                            "Live" span #waiting .count hidden aria-label="calls wait" {}
                        }
                        a href="#/tools" data-pages="tools tool" { "Tools" }
                        a href="#/builder" data-pages="builder review" { "Builder" }
                        a href="#/history" data-pages="history call" { "History" }
                    }
                }
                main #page tabindex="-1" {}
                section #locked .card hidden {
                    h1 { "The console is locked" }
                    p #reason {}
                    p.faint {
                        "Press Enter in the terminal where " code { "guard ui" }
                        " runs, and open the link that it prints. A draft is kept while it runs."
                    }
                }
                noscript { p.empty { "The console needs JavaScript." } }
                div #toast role="status" {}
                dialog #confirm aria-labelledby="question" {
                    p #question {}
                    div.actions {
                        button type="button" value="" autofocus { "Cancel" }
                        button #confirmed .danger type="button" value="yes" {}
                    }
                }
            }
        }
    }
}
