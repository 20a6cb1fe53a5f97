//! A port's rules: which of them it has itself, the program for the rest, and what each has matched.

use std::collections::HashMap;
use std::sync::Arc;

use ringport::forwarding::{Reader, port_share, rule_hits};
use ringport::{Port, Receive, Rule, RuleHits, RuleId};

use crate::broker::program::{Hits, Program, Scope};
use crate::error::Result;

pub type Rules = Arc<[Rule]>;

#[derive(Clone, Default)]
pub struct RuleBook {
    pub rules: Rules,
    /// What the port has of the first of them.
    pub share: Rules,
    /// What the workers apply, if anything.
    pub program: Option<Arc<Program>>,
    /// One for each rule.
    hits: Arc<[Arc<Hits>]>,
    /// What the port had counted when it was last read, and the rules that it does not count.
    read: HashMap<RuleId, RuleHits>,
    uncounted: Vec<usize>,
}

impl RuleBook {
    /// The book for other rules, in which those that stay keep their hits. It can take long.
    pub fn rewritten(
        &self,
        rules: Rules,
        receive: Receive,
        reader: Reader,
        scope: &Scope,
    ) -> Result<Self> {
        let share: Rules = port_share(&rules, receive, reader)?.into();
        let same = self.rules.iter().zip(&*rules).take_while(|(old, new)| old == new).count();
        let moved: HashMap<&Rule, _> = self.rules.iter().zip(&*self.hits).skip(same).collect();
        let later = rules[same..]
            .iter()
            .map(|rule| moved.get(rule).map(|&it| it.clone()).unwrap_or_default());
        let hits: Arc<[_]> = self.hits[..same].iter().cloned().chain(later).collect();
        // Frames that came in under the old share still need a program, though the port takes over.
        let is_needed = share != rules || self.program.is_some();
        let program = is_needed.then(|| Program::new(&rules, &share, &hits, scope)).transpose()?;
        Ok(Self {
            rules,
            share,
            program: program.map(Arc::new),
            hits,
            read: self.read.clone(),
            uncounted: Vec::new(),
        })
    }

    /// Whether the port applies all the rules itself.
    pub fn is_all_on_port(&self) -> bool {
        self.share == self.rules
    }

    /// Takes in what a port that has this share has counted since the last call.
    pub fn read_port(&mut self, port: &Port) {
        let Some(counted) = rule_hits(port).filter(|all| all.len() == self.share.len()) else {
            return;
        };
        let before = std::mem::take(&mut self.read);
        self.uncounted.clear();
        for (place, (id, now)) in counted.into_iter().enumerate() {
            let (Some(now), true) = (now, self.share[place] == self.rules[place]) else {
                self.uncounted.extend((self.share[place] == self.rules[place]).then_some(place));
                continue;
            };
            let old = before.get(&id).copied().unwrap_or_default();
            self.hits[place]
                .add(now.packets.saturating_sub(old.packets), now.bytes.saturating_sub(old.bytes));
            self.read.insert(id, now);
        }
    }

    /// For a port that has opened anew, and counts from zero.
    pub fn forget_port(&mut self) {
        self.read.clear();
    }

    pub fn hits(&self) -> Vec<Option<RuleHits>> {
        let mut all = Vec::from_iter(self.hits.iter().map(|hits| Some(hits.read())));
        self.uncounted.iter().for_each(|&place| all[place] = None);
        all
    }

    pub fn clear_hits(&self) {
        self.hits.iter().for_each(|hits| hits.clear());
    }
}
