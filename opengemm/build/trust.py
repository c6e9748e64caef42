"""Loading a library runs it, so whoever can write to the build cache could run code as whoever uses it."""

import grp
import os
import pwd
import stat
from pathlib import Path

from opengemm.environment import switch

_UNMAPPED_USER = 65534  # how root's folders look in a rootless container, and on some network disks

CURE = (
    "Make it yours alone with `chown` and `chmod go-w` (with -R for the cache itself), set OPENGEMM_CACHE to a folder "
    "of your own, or, if you trust all who can write there, set OPENGEMM_TRUST_CACHE=1."
)


def why_untrusted(root: Path, *names: str) -> str | None:
    """Looks at the folders above `root`, at it, and then down through `names`, as far as they exist."""
    if switch("OPENGEMM_TRUST_CACHE", default=False):
        return None
    if reason := _why_replaceable(root):
        return reason
    is_reachable = True
    for path in (root.joinpath(*names[:count]) for count in range(len(names) + 1)):
        try:
            status = path.stat()
        except OSError:
            return None
        if status.st_uid not in (os.geteuid(), 0):
            return f"{path} belongs to another user"
        is_reachable = is_reachable or path.is_symlink()
        if is_reachable and _others_may(path, status, stat.S_IWGRP, stat.S_IWOTH):
            return f"other users can write to {path}"
        is_reachable = is_reachable and _others_may(path, status, stat.S_IXGRP, stat.S_IXOTH)
    return None


def refusal(reason: str) -> str:
    return f"{reason}, so no code is loaded from it. {CURE}"


def _why_replaceable(path: Path, links_left: int = 40) -> str | None:
    """Whoever can rename a folder or a link on the way to `path` can put another in its place."""
    is_reachable = True
    for step in (*reversed(path.parents), path):
        try:
            status = step.lstat()
        except OSError:
            return None
        if status.st_uid not in (os.geteuid(), 0, _UNMAPPED_USER):
            return f"{step} belongs to another user"
        if step.is_symlink() and links_left:
            target = step.parent.resolve() / step.readlink() / path.relative_to(step)
            return _why_replaceable(target, links_left - 1)
        is_open = _others_may(step, status, stat.S_IWGRP, stat.S_IWOTH) and not status.st_mode & stat.S_ISVTX
        if is_reachable and is_open:
            return f"other users can write to {step}"
        is_reachable = is_reachable and _others_may(step, status, stat.S_IXGRP, stat.S_IXOTH)
    return None


def _others_may(path: Path, status: os.stat_result, group_bit: int, other_bit: int) -> bool:
    if status.st_mode & other_bit:
        return True
    return bool(status.st_mode & group_bit) and (not _is_own_group(status.st_gid) or _has_access_list(path))


def _has_access_list(path: Path) -> bool:
    """Then the group's bits stand for everyone on the list."""
    try:
        return "system.posix_acl_access" in os.listxattr(path)
    except OSError:
        return False


def _is_own_group(group_id: int) -> bool:
    """Many systems give each user a group of the same name, and make new files writable by it."""
    try:
        group, user = grp.getgrgid(group_id), pwd.getpwuid(os.geteuid())
    except KeyError:
        return False
    # OpenShift and its kin put every container's user into root's group.
    return group_id != 0 and group.gr_name == user.pw_name and set(group.gr_mem) <= {user.pw_name}
