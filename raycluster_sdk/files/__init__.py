"""Local files on their way to and from nodes: mounts, uploads, downloads and job packages."""
