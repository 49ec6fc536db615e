"""Unpacks Debian packages into the cache, from the system's mirror, without installing them."""

import platform
from collections.abc import Sequence
from pathlib import Path

from emulation.host import EmulationError, cached, call, scratch, write

# Debian 13 is the first with oneDNN 3 for Arm and with a Bochs that has AMX.
SUITE = "trixie"
BACKPORTS = f"{SUITE}-backports"


def own_suite() -> str:
    return platform.freedesktop_os_release().get("VERSION_CODENAME", "")


def mirror() -> str:
    listing = ["apt-get", "indextargets", "--format", "$(REPO_URI) $(RELEASE)", "Component: main"]
    # A source's origin is known only once "apt-get update" has run.
    for narrowing in ("Origin: Debian", "--no-release-info"):
        for line in call(*listing, narrowing).splitlines():
            address, _, suite = line.rpartition(" ")
            if suite in (own_suite(), "stable", "oldstable", "testing", "unstable", "sid"):
                return address
    raise EmulationError("apt's sources name no mirror of Debian")


def download(into: Path, packages: Sequence[str], arch: str, suites: Sequence[str]) -> list[Path]:
    """The packages and all that they depend on: apt is told that nothing is installed."""
    for folder in ("lists/partial", "archives/partial", "empty"):
        (into / folder).mkdir(parents=True)
    address = mirror()
    write(into / "sources.list", "".join(f"deb {address} {suite} main\n" for suite in suites))
    write(into / "status", "")
    # The system's settings still apply, for its proxy and keys; its hooks would alter its files.
    write(
        into / "apt.conf",
        f"""
        #clear APT::Update::Pre-Invoke;
        #clear APT::Update::Post-Invoke;
        #clear APT::Update::Post-Invoke-Success;
        #clear APT::Architectures;
        #clear APT::Default-Release;
        APT {{ Architecture "{arch}"; Architectures {{ "{arch}"; }}; }};
        Acquire {{ Languages "none"; Retries "3"; }};
        Debug::NoLocking "true";
        Dir {{ State "{into}"; State::status "{into}/status"; Cache "{into}"; Log "{into}"; }};
        Dir::Etc {{ SourceList "{into}/sources.list"; SourceParts "{into}/empty"; }};
        Dir::Etc {{ Preferences "{into}/empty/none"; PreferencesParts "{into}/empty"; }};
        """,
    )
    apt = ["apt-get", "-qq", "-c", f"{into}/apt.conf"]
    call(*apt, "update", "--error-on=any")
    call(*apt, "install", "--download-only", "--no-install-recommends", *packages)
    return sorted((into / "archives").glob("*.deb"))


def root(
    name: str,
    packages: Sequence[str],
    arch: str = "amd64",
    suites: Sequence[str] = (SUITE,),
    without: Sequence[str] = (),
) -> Path:
    """A folder that holds the packages' files as / would."""

    def unpack(folder: Path) -> None:
        with scratch() as downloads:
            for archive in download(downloads, packages, arch, suites):
                if archive.name.partition("_")[0] not in without:
                    call("dpkg-deb", "--extract", archive, folder)
        for link in ("bin", "lib", "lib64"):
            if (folder / "usr" / link).exists() and not (folder / link).exists():
                (folder / link).symlink_to(f"usr/{link}")

    return cached(name, (packages, arch, suites, without), unpack)


def program(root: Path, path: str) -> list[str | Path]:
    """The command for one of an amd64 root's programs, whose C library may be newer than ours."""
    libraries = root / "usr/lib/x86_64-linux-gnu"
    return [libraries / "ld-linux-x86-64.so.2", "--library-path", libraries, root / path]
