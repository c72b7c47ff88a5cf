//! Settings in nginx's configuration. Their offsets come from nginx's own tables of directives.

use std::ffi::c_void;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr;
use std::sync::{LazyLock, OnceLock};

use anyhow::{Context, Result};

use super::{Module, NgxStr, Request, ngx_http_core_module};

/// `ngx_command_t`.
#[repr(C)]
pub(super) struct Command {
    name: NgxStr,
    kind: usize,
    parse: *const c_void,
    configuration: usize,
    offset: usize,
    post: *const c_void,
}

/// `ngx_path_t`, with no levels of subdirectories.
#[repr(C)]
struct TemporaryPath {
    name: NgxStr,
    zeroed: [usize; 10],
}

unsafe extern "C" {
    static ngx_core_module: Module;
}

impl Module {
    /// Where the directive `name` stores its value in the module's configuration.
    pub(super) fn find_offset(&self, name: &str) -> Result<usize> {
        // SAFETY: the table is static, and ends with a command that has an empty name.
        let mut commands = unsafe {
            (0..)
                .map(|index| &*self.commands.add(index))
                .map(|command| (command.name.as_bytes(), command.offset))
                .take_while(|(name, _)| !name.is_empty())
        };
        let offset =
            commands.find_map(|(other, offset)| (other == name.as_bytes()).then_some(offset));
        offset.with_context(|| format!("nginx has no directive {name}"))
    }
}

/// The `root` directive has no offset of its own, but its field directly precedes `post_action`.
pub(super) fn find_root_offset() -> Result<usize> {
    // SAFETY: nginx sets its modules up before any Lua runs.
    Ok(unsafe { &ngx_http_core_module }.find_offset("post_action")? - size_of::<NgxStr>())
}

/// For the master, while it reads its config: whether its workers will give up root.
pub fn are_workers_unprivileged() -> Result<bool> {
    // SAFETY: the `user` directive's uid and gid directly precede `working_directory`. The uid is
    // -1 while the directive has not been read, and then becomes that of nobody.
    unsafe {
        let offset =
            ngx_core_module.find_offset("working_directory")? - size_of::<[libc::uid_t; 2]>();
        let uid = ngx_core_module
            .get_configuration()
            .byte_add(offset)
            .cast::<libc::uid_t>()
            .read();
        Ok(libc::geteuid() == 0 && uid != 0)
    }
}

impl Request {
    /// # Safety
    ///
    /// `offset` is that of a field of `ngx_http_core_loc_conf_t`.
    #[inline]
    unsafe fn find_location_setting<T>(self, offset: usize) -> *mut T {
        // SAFETY: the request is live, and has a configuration for each module.
        unsafe {
            let location = *(*self.0)
                .location_configurations
                .add(ngx_http_core_module.context_index);
            location.byte_add(offset).cast()
        }
    }

    /// `$document_root` would evaluate the operator's variables before they are set, and cache the result.
    #[inline]
    pub(super) fn read_configured_root(&self) -> &[u8] {
        static OFFSET: LazyLock<usize> =
            LazyLock::new(|| find_root_offset().expect("the self-test found it"));
        // SAFETY: the setting is a string that lasts as long as the configuration.
        unsafe {
            self.find_location_setting::<NgxStr>(*OFFSET)
                .read()
                .as_bytes()
        }
    }

    /// Makes the request's location spool bodies to `directory`, which must be the same in every call.
    /// nginx's config cannot name it, since the path holds a descriptor's number.
    pub fn set_body_directory(self, directory: &Path) -> Result<()> {
        static PATH_ADDRESS: OnceLock<usize> = OnceLock::new();
        let address = *PATH_ADDRESS.get_or_init(|| {
            let name = NgxStr::new(directory.as_os_str().as_bytes().to_vec().leak());
            Box::into_raw(Box::new(TemporaryPath {
                name,
                zeroed: [0; 10],
            }))
            .expose_provenance()
        });
        // SAFETY: the request is live, and the setting is a pointer in its location's configuration.
        unsafe {
            let offset = ngx_http_core_module.find_offset("client_body_temp_path")?;
            let setting = self.find_location_setting::<*const TemporaryPath>(offset);
            setting.write(ptr::with_exposed_provenance(address));
        }
        Ok(())
    }
}
