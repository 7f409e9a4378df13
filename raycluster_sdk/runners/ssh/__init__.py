"""The runner for hosts behind SSH. Only `pool` can be imported without loading asyncssh."""
