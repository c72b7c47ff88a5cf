//! Decides how a leader reconciles the membership with the members' config files. No single file is
//! authoritative, because they are updated one at a time.

use crate::members::{Member, Membership, MembershipChange};
use crate::replica::consensus::Consensus;
use crate::replica::view::ClusterView;

pub enum MembershipAction {
    Yield,
    /// The leader is to be removed, so another voter must lead first.
    TransferLeadership,
    Propose(MembershipChange),
}

pub fn decide_membership_action(
    view: &ClusterView,
    has_proposals: bool,
) -> Option<MembershipAction> {
    let consensus = view
        .raft
        .consensus()
        .filter(|consensus| consensus.is_leader())?;
    let raft = consensus.raft();
    if raft.has_pending_conf() || !raft.commit_to_current_term() || raft.lead_transferee.is_some() {
        return None;
    }
    if !has_proposals && should_yield(view, consensus) {
        return Some(MembershipAction::Yield);
    }
    Some(match find_next_change(view, consensus)? {
        MembershipChange::Remove(id) if id == view.local.id() => {
            MembershipAction::TransferLeadership
        }
        change => MembershipAction::Propose(change),
    })
}

/// An empty cluster yields to a listed cluster that has data, or else a lower id.
fn should_yield(view: &ClusterView, consensus: &Consensus) -> bool {
    let local_history = &consensus.header().epoch_history;
    view.progress.applied().is_empty
        && view.progress.applied().index == consensus.last_position().1
        && view.list_foreign_peers().any(|(_, member_state)| {
            !member_state.is_empty
                || (
                    member_state.epoch_history.cluster_id,
                    &member_state.epoch_history.epochs,
                ) < (local_history.cluster_id, &local_history.epochs)
        })
}

/// Whether `voter`'s config file lists `node_id`, or `None` if `voter` is unreachable.
fn is_listed_by(view: &ClusterView, voter: &Member, node_id: &str) -> Option<bool> {
    if voter.id == view.local.id() {
        return Some(view.local.is_listed(node_id));
    }
    let listed = &view
        .peers
        .get_reachable(voter.id, view.now_ms)?
        .report
        .listed;
    Some(listed.iter().any(|name| name == node_id))
}

/// `member` with the `node_id` and address that it reports now. Config files list it by that
/// `node_id`.
fn refresh_member(view: &ClusterView, member: &Member) -> Member {
    match view.peers.get_reachable(member.id, view.now_ms) {
        Some(peer) => peer.to_member(member.is_voter),
        None if member.id == view.local.id() => Member {
            is_voter: member.is_voter,
            ..view.local.to_voter()
        },
        None => member.clone(),
    }
}

fn should_remove(view: &ClusterView, membership: &Membership, member: &Member) -> bool {
    let others = membership.voters().filter(|voter| voter.id != member.id);
    let omitting = others
        .clone()
        .filter(|voter| is_listed_by(view, voter, &member.node_id) == Some(false));
    omitting.count() * 2 > others.count()
        || (member.id != view.local.id() && view.peers.is_replaced(member, view.now_ms))
}

fn find_next_change(view: &ClusterView, consensus: &Consensus) -> Option<MembershipChange> {
    let membership = consensus.membership();
    let is_listed_by_majority = |node_id: &str| {
        membership.has_majority(|voter| is_listed_by(view, voter, node_id) == Some(true))
    };
    let members = || membership.members.iter();

    let renames = members()
        .map(|member| refresh_member(view, member))
        .filter(|refreshed| membership.get(refreshed.id) != Some(refreshed));
    let removal = |is_local: bool| {
        let candidates = members().filter(move |member| (member.id == view.local.id()) == is_local);
        candidates
            .filter(|member| should_remove(view, membership, member))
            .map(|member| MembershipChange::Remove(member.id))
    };
    let promotions = members()
        .filter(|member| {
            !member.is_voter && view.is_in_sync(member.id) && is_listed_by_majority(&member.node_id)
        })
        .filter(|member| !view.is_outdated(member.id))
        .map(|member| Member {
            is_voter: true,
            ..member.clone()
        });
    let joining_peers = view
        .peers
        .list_reachable(view.now_ms)
        .filter(|peer| peer.report.member_state.is_none());
    let additions = joining_peers
        .map(|peer| peer.to_member(false))
        .filter(|new| {
            is_listed_by_majority(&new.node_id)
                && members().all(|old| old.id != new.id && old.node_id != new.node_id)
        });

    let sets = renames
        .chain(promotions)
        .chain(additions)
        .map(MembershipChange::Set);
    sets.chain(removal(false))
        .chain(removal(true))
        .find(|change| {
            let mut next = membership.clone();
            next.apply_change(change.clone(), 0);
            next.has_majority(|voter| view.is_in_sync(voter.id))
        })
}
