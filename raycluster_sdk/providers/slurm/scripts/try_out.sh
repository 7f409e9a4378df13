# Asks whether a job with the arguments "$@" would be taken, and prints the answer and the time.
said=$(sbatch --test-only "$@" <<<'#!/bin/sh' 2>&1) || { echo "$said" >&2; exit 1; }
echo "$said"
date +'now %FT%T'
