//! Refreshes the signing keys, and caches the last valid set across outages and restarts.

use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::jwks::{self, Keys, PublicKey};
use crate::{Clock, KeySetSettings, cache_file};

const REFRESH_INTERVAL: Duration = Duration::from_secs(5 * 60);
const ON_DEMAND_FETCH_INTERVAL: Duration = Duration::from_secs(10);
const MAX_AGE_SECONDS: f64 = 24.0 * 3600.0;

#[derive(Serialize, Deserialize)]
struct FetchedKeySet {
    url: String,
    unix_seconds: f64,
    keys: Keys,
}

#[derive(Default)]
struct State {
    last_valid: Option<Arc<FetchedKeySet>>,
    /// A fetch has been requested or is in progress.
    is_fetching: bool,
    /// When an unknown key id last caused a fetch.
    fetch_requested_at: Option<Instant>,
}

pub struct KeySet {
    clock: Clock,
    state: watch::Sender<State>,
}

impl KeySet {
    pub fn start(settings: KeySetSettings, clock: Clock, tasks: &mut JoinSet<()>) -> Arc<Self> {
        let state = watch::Sender::new(State {
            is_fetching: true,
            ..State::default()
        });
        let key_set = Arc::new(Self { clock, state });
        tasks.spawn(key_set.clone().run_refresh_loop(settings));
        key_set
    }

    pub fn is_available(&self) -> bool {
        self.get_unexpired_keys(&self.state.borrow()).is_some()
    }

    pub fn get(&self, key_id: &str) -> Option<PublicKey> {
        self.find_key(&self.state.borrow(), key_id)
    }

    pub async fn get_or_fetch(&self, key_id: &str) -> Option<PublicKey> {
        if let Some(key) = self.wait_for_key(key_id).await {
            return Some(key);
        }
        // A fetch that was already in progress may have read the set before the key was published.
        self.request_fetch();
        self.wait_for_key(key_id).await
    }

    async fn wait_for_key(&self, key_id: &str) -> Option<PublicKey> {
        let mut changes = self.state.subscribe();
        let is_decided =
            |state: &State| !state.is_fetching || self.find_key(state, key_id).is_some();
        let state = changes.wait_for(is_decided).await.ok()?;
        self.find_key(&state, key_id)
    }

    fn request_fetch(&self) {
        let now = self.clock.get_instant();
        self.state.send_if_modified(|state| {
            let is_allowed = state
                .fetch_requested_at
                .is_none_or(|last| now >= last + ON_DEMAND_FETCH_INTERVAL);
            if is_allowed {
                state.fetch_requested_at = Some(now);
                state.is_fetching = true;
            }
            is_allowed
        });
    }

    fn find_key(&self, state: &State, key_id: &str) -> Option<PublicKey> {
        self.get_unexpired_keys(state)?.get(key_id).copied()
    }

    fn get_unexpired_keys<'a>(&self, state: &'a State) -> Option<&'a Keys> {
        let set = state.last_valid.as_ref()?;
        // A future timestamp, from a clock that has since been corrected, must also expire.
        let age = (self.clock.get_unix_seconds() - set.unix_seconds).abs();
        (age <= MAX_AGE_SECONDS).then_some(&set.keys)
    }

    /// Fetches in this task and not in a request, so that a cancelled request does not cancel a
    /// fetch.
    async fn run_refresh_loop(self: Arc<Self>, settings: KeySetSettings) {
        let cached = cache_file::load_json::<Arc<FetchedKeySet>>(&settings.cache_file).await;
        let cached = cached.filter(|set| set.url == settings.url);
        self.state.send_modify(|state| state.last_valid = cached);

        let mut changes = self.state.subscribe();
        loop {
            let next_refresh = self.clock.get_instant() + REFRESH_INTERVAL;
            self.refresh_keys(&settings).await;
            tokio::select! {
                _ = changes.wait_for(|state| state.is_fetching) => {}
                () = self.clock.sleep_until(next_refresh) => {}
            }
            self.state.send_modify(|state| state.is_fetching = true);
        }
    }

    async fn refresh_keys(&self, settings: &KeySetSettings) {
        match jwks::fetch_key_set(&settings.client, &settings.url).await {
            Ok(keys) => {
                let set = Arc::new(FetchedKeySet {
                    url: settings.url.clone(),
                    unix_seconds: self.clock.get_unix_seconds(),
                    keys,
                });
                self.state
                    .send_modify(|state| state.last_valid = Some(set.clone()));
                cache_file::store_json(&settings.cache_file, set).await;
            }
            Err(error) if self.is_available() => {
                log::warn!("cannot fetch the key set, keeping the last good one: {error}");
            }
            Err(error) => log::error!("cannot fetch the key set, so tokens are refused: {error}"),
        }
        self.state.send_modify(|state| state.is_fetching = false);
    }
}
