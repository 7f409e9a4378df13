# Sets $own_home to where our folder $place is or can be made: the home or, for a missing or
# read-only one, a $spare_home. No setting has a say, or a changed config would lose its nodes.
: "${place?}"
choose_home() {
    local above=${HOME%/}/$place spare number=0 spares=({/var,}"/tmp/raycluster_sdk-$UID")
    for spare in "${spares[@]}" {/var,}"/tmp/raycluster_sdk-$UID".*; do
        [[ -d $spare/$place && -O $spare && ! -L $spare ]] && spare_home=$spare && return
    done
    [[ -d $above ]] && return
    until [[ -e $above || $above != */* ]]; do above=${above%/*}; done
    [[ $HOME && -d $above/ && -w $above/ ]] && return
    for spare in "${spares[@]}"; do
        [[ -w ${spare%/*} ]] || continue
        # Other users may have taken any number of names.
        spare_home=$spare
        until [[ ! -L $spare_home && (! -e $spare_home || -O $spare_home) ]]; do
            spare_home=$spare.$((++number))
        done
        return
    done
}
spare_home=''
choose_home || :
# shellcheck disable=SC2034 # for the script that follows
own_home=${spare_home:-${HOME%/}}
