//! Verifies passwords, running bcrypt as seldom as possible and never concurrently.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use aws_lc_rs::hmac;
use lru::LruCache;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tokio::task::{JoinSet, spawn_blocking};

use crate::fingerprint::Fingerprint;
use crate::password_queue::PasswordQueue;
use crate::{AuthError, Clock, Permissions, Settings, cache_file};

const BCRYPT_INPUT_BYTES: usize = 72;
const REJECTED_CAPACITY: NonZeroUsize = NonZeroUsize::new(8192).unwrap();
const QUEUE_TIMEOUT: Duration = Duration::from_secs(10);

/// One configured hash, and the cached result of matching it.
struct PasswordHash {
    bcrypt: String,
    /// Keyed with the hash, including its salt, so that the cache file alone does not allow offline
    /// guessing.
    digest_key: hmac::Key,
    /// The digest of the only password that matches.
    matched_digest: OnceLock<Vec<u8>>,
    permissions: Arc<Permissions>,
}

#[derive(Serialize, Deserialize)]
struct CacheEntry {
    hash: Vec<u8>,
    #[serde(rename = "value")]
    password_digest: Vec<u8>,
}

impl PasswordHash {
    fn new(setting: &str, bcrypt: &str, valid_until: Option<u64>) -> Option<Self> {
        if bcrypt.is_empty() {
            return None;
        }
        if bcrypt.parse::<bcrypt::HashParts>().is_err() {
            log::error!("auth.{setting} is not a bcrypt hash, so no password can match it");
            return None;
        }
        Some(Self {
            bcrypt: bcrypt.to_owned(),
            digest_key: hmac::Key::new(hmac::HMAC_SHA256, bcrypt.as_bytes()),
            matched_digest: OnceLock::new(),
            permissions: Arc::new(Permissions::for_password(valid_until)),
        })
    }

    fn compute_digest(&self, password: &[u8]) -> Vec<u8> {
        hmac::sign(&self.digest_key, password).as_ref().to_vec()
    }

    /// Identifies this hash in the cache file. No password is empty, so it cannot equal a
    /// password's digest.
    fn compute_cache_id(&self) -> Vec<u8> {
        self.compute_digest(b"")
    }

    fn is_unmatched(&self) -> bool {
        self.matched_digest.get().is_none()
    }

    fn is_known_to_match(&self, password: &[u8]) -> bool {
        // `verify` compares in constant time.
        (self.matched_digest.get())
            .is_some_and(|digest| hmac::verify(&self.digest_key, password, digest).is_ok())
    }

    async fn run_bcrypt(&self, password: &[u8]) -> bool {
        let (password, hash) = (password.to_vec(), self.bcrypt.clone());
        matches!(
            spawn_blocking(move || bcrypt::verify(password, &hash)).await,
            Ok(Ok(true))
        )
    }
}

pub struct PasswordVerifier {
    hashes: Vec<PasswordHash>,
    clock: Clock,
    rejected: Mutex<LruCache<Fingerprint, ()>>,
    queue: Mutex<PasswordQueue>,
    password_queued: Notify,
    /// A match can decide the result for every queued password.
    hash_matched: Notify,
}

impl PasswordVerifier {
    pub fn start(settings: &Settings, clock: Clock, tasks: &mut JoinSet<()>) -> Arc<Self> {
        let current = PasswordHash::new("password_hash", &settings.password_hash, None);
        let previous = PasswordHash::new(
            "previous_password_hash",
            &settings.previous_password_hash,
            Some(settings.previous_password_valid_until),
        );
        let passwords = Arc::new(Self {
            hashes: current.into_iter().chain(previous).collect(),
            clock,
            rejected: Mutex::new(LruCache::sparse(REJECTED_CAPACITY)),
            queue: Mutex::new(PasswordQueue::new()),
            password_queued: Notify::new(),
            hash_matched: Notify::new(),
        });
        let candidates = settings.candidate_passwords.clone();
        tasks.spawn(
            passwords
                .clone()
                .process_queue(candidates, settings.password_cache_file.clone()),
        );
        passwords
    }

    pub async fn verify(&self, password: &[u8]) -> Result<Arc<Permissions>, AuthError> {
        let password = normalize_password(password).ok_or(AuthError::WrongPassword)?;
        if let Some(result) = self.get_cached_result(password) {
            return result;
        }
        let mut completion = self.queue.lock().push(password);
        self.password_queued.notify_one();
        let deadline = self.clock.get_instant() + QUEUE_TIMEOUT;
        loop {
            let hash_matched = self.hash_matched.notified();
            if let Some(result) = self.get_cached_result(password) {
                return result;
            }
            tokio::select! {
                () = hash_matched => {}
                _ = completion.changed() => break,
                () = self.clock.sleep_until(deadline) => break,
            }
        }
        self.get_cached_result(password)
            .unwrap_or(Err(AuthError::Busy))
    }

    fn list_valid_hashes(&self) -> impl Iterator<Item = &PasswordHash> {
        self.hashes.iter().filter(|hash| {
            (hash.permissions.expires_at())
                .is_none_or(|end| self.clock.get_unix_seconds() < end as f64)
        })
    }

    /// Returns `None` if the result requires bcrypt.
    fn get_cached_result(&self, password: &[u8]) -> Option<Result<Arc<Permissions>, AuthError>> {
        // Read first: a concurrent match between the two steps must not cause a rejection.
        let has_unmatched_hash = self.list_valid_hashes().any(PasswordHash::is_unmatched);
        if let Some(hash) = self
            .list_valid_hashes()
            .find(|hash| hash.is_known_to_match(password))
        {
            return Some(Ok(hash.permissions.clone()));
        }
        let is_wrong = !has_unmatched_hash
            || self
                .rejected
                .lock()
                .get(&Fingerprint::of(password))
                .is_some();
        is_wrong.then_some(Err(AuthError::WrongPassword))
    }

    /// The only caller of bcrypt.
    async fn process_queue(self: Arc<Self>, candidates: Vec<String>, password_cache_file: PathBuf) {
        self.load_cache(&password_cache_file).await;
        for password in candidates
            .iter()
            .filter_map(|text| normalize_password(text.as_bytes()))
        {
            self.verify_with_bcrypt(password, &password_cache_file)
                .await;
        }
        loop {
            let Some(password) = self.queue.lock().peek() else {
                self.password_queued.notified().await;
                continue;
            };
            self.verify_with_bcrypt(&password, &password_cache_file)
                .await;
            self.queue.lock().remove(&password);
            // Yields, since passwords that need no hashing would otherwise be drained in one long
            // poll.
            tokio::task::coop::consume_budget().await;
        }
    }

    async fn verify_with_bcrypt(&self, password: &[u8], password_cache_file: &Path) {
        if self.get_cached_result(password).is_some() {
            return;
        }
        for hash in self.list_valid_hashes().filter(|hash| hash.is_unmatched()) {
            if hash.run_bcrypt(password).await {
                self.record_match(hash, hash.compute_digest(password));
                return self.store_cache(password_cache_file).await;
            }
        }
        self.rejected.lock().put(Fingerprint::of(password), ());
    }

    fn record_match(&self, hash: &PasswordHash, digest: Vec<u8>) {
        hash.matched_digest.get_or_init(|| digest);
        self.hash_matched.notify_waiters();
    }

    async fn load_cache(&self, path: &Path) {
        let cached: Vec<CacheEntry> = cache_file::load_json(path).await.unwrap_or_default();
        for hash in &self.hashes {
            if let Some(entry) = cached
                .iter()
                .find(|entry| entry.hash == hash.compute_cache_id())
            {
                self.record_match(hash, entry.password_digest.clone());
            }
        }
    }

    async fn store_cache(&self, path: &Path) {
        let entries = self.hashes.iter().filter_map(|hash| {
            Some(CacheEntry {
                hash: hash.compute_cache_id(),
                password_digest: hash.matched_digest.get()?.clone(),
            })
        });
        let cached: Vec<_> = entries.collect();
        cache_file::store_json(path, cached).await;
    }
}

/// Only one password may match a hash, or the first to match would lock out the others. bcrypt
/// ignores everything after 72 bytes, and repeats its input after a NUL, so that `a\0a` matches the
/// hash of `a`.
fn normalize_password(password: &[u8]) -> Option<&[u8]> {
    let part = &password[..password.len().min(BCRYPT_INPUT_BYTES)];
    (!part.is_empty() && !part.contains(&0)).then_some(part)
}
