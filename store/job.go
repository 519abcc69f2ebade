package store

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"strings"
	"time"
)

// jobVariable names a job outright, in place of what its launcher says.
const jobVariable = "LCCL_JOB_ID"

// jobNames has, for each kind of launcher, the variables that it sets alike in
// all processes of a job. The first variable shows that the launcher is at work.
//
// Only the first launcher that is at work counts, and each comes before those that
// can start it: the ranks of one torchrun job may be in different Slurm steps,
// and mpirun does not pass a scheduler's variables on to other hosts.
var jobNames = [][]string{
	{jobVariable},
	{"TORCHELASTIC_RUN_ID"}, // "none" unless the user gives one; the master's address then tells jobs apart
	{"PMIX_NAMESPACE"},      // Open MPI's mpirun, and others that use PMIx
	{"SLURM_JOB_ID", "SLURM_STEP_ID"},
	{"FLUX_JOB_ID"},
	{"PBS_JOBID"},
	{"LSB_JOBID", "LSB_JOBINDEX"},
}

// A job is the settings that tell a job from others, such as `SLURM_JOB_ID="17"`.
// It is empty if the environment has none. It errs towards telling processes
// apart: ranks that fail to meet get an error, but jobs that mix get wrong results.
type job string

// with adds a setting to j, unless its value is blank.
func (j job) with(name, value string) job {
	if value = strings.TrimSpace(value); value == "" {
		return j
	}
	return job(strings.TrimSpace(fmt.Sprintf("%s %s=%q", j, name, value)))
}

// jobByName returns the job as the user or the launcher names it.
func jobByName(getenv func(string) string) (j job) {
	for _, variables := range jobNames {
		if strings.TrimSpace(getenv(variables[0])) != "" {
			for _, name := range variables {
				j = j.with(name, getenv(name))
			}
			break
		}
	}
	return j
}

// jobByNameAndMaster also tells apart jobs that have one name, or none.
func jobByNameAndMaster(ctx context.Context, getenv func(string) string) job {
	j := jobByName(getenv)
	if strings.TrimSpace(getenv(jobVariable)) != "" {
		return j
	}
	port := strings.TrimSpace(getenv("MASTER_PORT"))
	if number, ok := parsePort(port); ok {
		port = number
	}
	host := agreeOnMaster(ctx, getenv, canonicalHost(getenv("MASTER_ADDR")))
	return j.with("MASTER_ADDR", host).with("MASTER_PORT", port)
}

// canonicalHost returns one spelling of a host's name or address. It does not
// resolve names, because hosts get different answers, most of all for their own.
func canonicalHost(text string) string {
	host := strings.ToLower(strings.Trim(strings.TrimSpace(text), "[]"))
	host = strings.TrimRight(host, ".")
	address, err := netip.ParseAddr(host)
	if err == nil {
		address = address.Unmap().WithZone("")
		host = address.String()
	}
	// Jobs on different hosts all say localhost:29500, and each means its own host.
	if host == "localhost" || address.IsLoopback() || address.IsUnspecified() {
		if name, err := os.Hostname(); err == nil {
			return strings.ToLower(name)
		}
	}
	return host
}

// agreeOnMaster returns the spelling of the master's address that all of a
// torchrun job's ranks use. With a static rendezvous, each node has MASTER_ADDR as
// it was typed there, so the first rank leaves its own in torchrun's store for
// the others. Without that store, a rank keeps its own spelling.
func agreeOnMaster(ctx context.Context, getenv func(string) string, own string) string {
	place, _ := parseEnv(getenv, 0)
	agent, ok := place.(torchLocation)
	if !ok {
		return own
	}
	// The store is up before any rank starts, so one that does not answer has gone with its node.
	const limit = 5 * time.Second
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	d := agent.newDriver()
	defer func() { _ = d.close() }() // it cannot fail
	first, err := d.do(ctx, request{op: opCompareAndSet, key: meetingPrefix + "master", value: []byte(own)})
	if err != nil {
		return own
	}
	return string(first.value)
}

// advice tells ranks that did not meet what to compare.
func (j job) advice() string {
	identity := "this rank's environment names no job"
	if j != "" {
		identity = "this rank's job is " + string(j)
	}
	return identity + ", and only ranks of one job and one release of lccl meet: if the others name another job, " +
		"give all the same " + jobVariable
}
