#!/bin/sh
# two_hosts.sh MPIEXEC ARGUMENTS...: runs an MPICH job on two network namespaces, as if they were
# two hosts. Only a veth pair joins them, and all of it goes when the job ends. It needs no root.
# RATE (such as 1gbit) limits the link. The last line of output counts the bytes that crossed it.
set -eu
case $1 in
--inside)
    shift
    export HYDRA_LAUNCHER=ssh HYDRA_LAUNCHER_EXEC="$0" HYDRA_IFACE=near
    export MPIR_CVAR_CH4_NETMOD=ofi FI_PROVIDER=tcp # Else MPI would find the shared memory.
    unshare --net sleep infinity &
    export FAR=$!
    trap 'kill $FAR' EXIT
    until [ "$(readlink /proc/$FAR/ns/net)" != "$(readlink /proc/$$/ns/net)" ]; do sleep 0.01; done
    ip link add name near type veth peer name far netns $FAR
    for end in "$$ near 1" "$FAR far 2"; do
        echo "$end" | {
            read -r process link number
            inside="nsenter --target $process --net"
            $inside ip address add "192.0.2.$number/24" dev "$link"
            $inside ip link set lo up
            $inside ip link set "$link" up
            [ -z "${RATE-}" ] ||
                $inside tc qdisc add dev "$link" root tbf rate "$RATE" burst 256kb latency 50ms
        }
    done
    # MPI passes over a link that is still coming up.
    until ip link show near | grep -q "state UP" &&
        nsenter --target $FAR --net ip link show far | grep -q "state UP"; do sleep 0.05; done
    mpiexec=$1 status=0
    shift
    "$mpiexec" -hosts 192.0.2.1,192.0.2.2 "$@" || status=$?
    awk '$1 == "near:" { print $2 + $10, "bytes crossed the link" }' /proc/net/dev
    exit $status
    ;;
-x) # mpiexec calls this in place of ssh, for the far host.
    shift 2
    exec nsenter --target "$FAR" --net sh -c "$*"
    ;;
*) exec unshare --user --map-root-user --net "$0" --inside "$@" ;;
esac
