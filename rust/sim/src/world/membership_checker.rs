//! The checker for the membership rules. It compares each new membership with the one before it and
//! with the config files that the voters had meanwhile.

use std::collections::{BTreeMap, BTreeSet};

use waypost_cluster::MembershipVersion;

use crate::failure::require;
use crate::world::host::parse_node_index;
use crate::{NODE_COUNT, World};

/// How long a peer may rely on a stale report.
const STALE_MS: u64 = 3000;

#[derive(Default)]
pub struct MembershipChecker {
    /// By epoch and index.
    memberships: BTreeMap<(u64, u64), Membership>,
    /// For each node, the lists that its owners were given, and when.
    peer_lists: [Vec<(u64, Vec<usize>)>; NODE_COUNT],
    /// For each node, the last membership version seen with its current disk.
    member_states: [Option<MembershipVersion>; NODE_COUNT],
    /// The nodes whose member id differs from the one in the voter set.
    changed_identity: BTreeSet<usize>,
    ids: [u64; NODE_COUNT],
    /// The nodes on which an operator has started a recovery.
    pub recovering: BTreeSet<usize>,
    pub bootstrap_count: usize,
}

struct Membership {
    voters: BTreeSet<usize>,
    seen_ms: u64,
    last_used_ms: u64,
}

impl MembershipChecker {
    pub fn record_peer_list(&mut self, node: usize, peer_list: &[usize], now_ms: u64) {
        self.peer_lists[node].push((now_ms, peer_list.to_vec()));
    }

    pub fn clear_member_state(&mut self, node: usize) {
        self.member_states[node] = None;
    }

    /// Whether `voter` has had, since `since_ms`, a peer list for which containing `node` equals
    /// `is_listed`.
    fn had_list_since(&self, voter: usize, node: usize, is_listed: bool, since_ms: u64) -> bool {
        let peer_lists = &self.peer_lists[voter];
        let first = peer_lists
            .partition_point(|(ms, _)| ms + STALE_MS < since_ms)
            .saturating_sub(1);
        peer_lists[first..]
            .iter()
            .any(|(_, list)| list.contains(&node) == is_listed)
    }

    /// The size of the smallest membership that may have committed something since `since_ms`.
    pub fn get_min_voter_count(&self, since_ms: u64) -> usize {
        let used = self
            .memberships
            .values()
            .filter(|membership| membership.last_used_ms >= since_ms);
        used.map(|membership| membership.voters.len())
            .min()
            .unwrap_or(1)
    }

    fn check_transition(&self, before: &Membership, after: &BTreeSet<usize>) {
        let Membership {
            voters, seen_ms, ..
        } = before;
        let changed: Vec<_> = voters.symmetric_difference(after).copied().collect();
        require!(
            Membership,
            changed.len() <= 1,
            "the voters went from {voters:?} to {after:?} in one step"
        );
        for node in changed {
            let promoted = after.contains(&node);
            let others = voters.iter().filter(|&&voter| voter != node);
            let agreeing = others
                .clone()
                .filter(|&&voter| self.had_list_since(voter, node, promoted, *seen_ms));
            let agreed = agreeing.count() * 2 > others.count()
                || (!promoted && self.changed_identity.contains(&node));
            require!(
                Membership,
                agreed,
                "the voters went from {voters:?} to {after:?} without a majority of their peer lists"
            );
        }
    }

    fn check_shrink(&self, before: &Membership, after: &BTreeSet<usize>) {
        let voters = &before.voters;
        let dropped: Vec<_> = voters.difference(after).copied().collect();
        let is_removable = |&node: &usize| {
            self.changed_identity.contains(&node)
                || after
                    .iter()
                    .all(|&voter| self.had_list_since(voter, node, false, before.seen_ms))
        };
        let safe = dropped.len() * 2 <= voters.len() && dropped.iter().all(is_removable);
        require!(
            Membership,
            safe,
            "{after:?} continued without a quorum of {voters:?}"
        );
    }
}

impl World {
    pub(crate) fn get_epoch(&self, node: usize) -> u64 {
        self.get_replica(node)
            .map_or(0, |replica| replica.get_membership_version().epoch)
    }

    pub fn get_voters(&self, node: usize) -> BTreeSet<usize> {
        let members = self.get_status(node).members;
        members
            .iter()
            .filter(|member| member.is_voter)
            .map(|member| parse_node_index(&member.node_id))
            .collect()
    }

    /// How many clusters have been bootstrapped.
    pub fn get_bootstrap_count(&self) -> usize {
        self.membership_checker.bootstrap_count
    }

    pub(crate) fn check_membership_version(&mut self, node: usize, version: MembershipVersion) {
        let MembershipVersion {
            id,
            epoch,
            membership_index,
        } = version;
        self.update_fingerprint(id ^ epoch ^ membership_index);
        let (voters, now_ms) = (self.get_voters(node), self.now_ms);
        if ![0, id].contains(&std::mem::replace(
            &mut self.membership_checker.ids[node],
            id,
        )) {
            self.membership_checker.changed_identity.insert(node);
            self.check_identity_change(node);
        }
        let membership_checker = &mut self.membership_checker;
        if epoch == 0 {
            return;
        }
        let previous = membership_checker.member_states[node].replace(version);
        if let Some(known) = membership_checker
            .memberships
            .get(&(epoch, membership_index))
        {
            require!(
                Membership,
                known.voters == voters,
                "n{node} has voters {voters:?} where another has {:?}",
                known.voters
            );
            return;
        }
        log::info!("the voters are {voters:?} from index {membership_index} of epoch {epoch:x}");
        let earlier = membership_checker
            .memberships
            .range((epoch, 0)..(epoch, membership_index))
            .next_back();
        if let Some((&key, before)) = earlier {
            membership_checker.check_transition(before, &voters);
            // After a recovery the old cluster may still hold the old identity.
            let promotions = voters
                .difference(&before.voters)
                .filter(|_| self.invariant_state.superseded.is_empty());
            for &promoted in promotions {
                if membership_checker.member_states[promoted]
                    .is_some_and(|member_state| member_state.id == membership_checker.ids[promoted])
                {
                    membership_checker.changed_identity.remove(&promoted);
                }
            }
            membership_checker
                .memberships
                .entry(key)
                .and_modify(|before| before.last_used_ms = now_ms);
        } else if !membership_checker.recovering.remove(&node) {
            match previous {
                Some(previous) if previous.id == id => {
                    membership_checker.check_shrink(
                        &membership_checker.memberships
                            [&(previous.epoch, previous.membership_index)],
                        &voters,
                    );
                }
                _ => {
                    require!(
                        Contained,
                        previous.is_none(),
                        "n{node} bootstrapped a cluster on a disk that had been in one"
                    );
                    membership_checker.bootstrap_count += 1;
                }
            }
        }
        let membership = Membership {
            voters,
            seen_ms: now_ms,
            last_used_ms: u64::MAX,
        };
        membership_checker
            .memberships
            .insert((epoch, membership_index), membership);
    }
}
