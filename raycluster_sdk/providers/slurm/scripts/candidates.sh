# Prints the nodes that a job with these options may be given, whatever their size and state.
: "${clusters?}" "${partition?}" "${nodelist?}" "${exclude?}"
clusters=${clusters:-$SBATCH_CLUSTERS} partition=${partition:-$SBATCH_PARTITION}
[[ $exclude ]] && scontrol show hostnames "$exclude" | sed 's/^/excluded|/'
sinfo --noheader --Node ${clusters:+"--clusters=$clusters"} ${nodelist:+"--nodes=$nodelist"} \
    ${partition:+"--partition=$partition"} --format='%P|%N|%T|%c|%m|%G|%f' |
    while IFS='|' read -r name rest; do
        # The default partition has a star.
        [[ $partition || $name == *\* ]] && echo "node|$rest"
    done
exit 0
