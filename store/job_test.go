package store

import (
	"errors"
	"net"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// environment reads settings such as "A=1,B=2".
func environment(settings string) func(string) string {
	values := map[string]string{}
	for setting := range strings.SplitSeq(settings, ",") {
		name, value, _ := strings.Cut(setting, "=")
		values[name] = value
	}
	return func(name string) string { return values[name] }
}

func mustOpenWith(t *testing.T, url, settings string) Client {
	t.Helper()
	c, err := OpenWithEnv(within(t, patience), url, environment(settings), 0)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, c.Close()) })
	return c
}

// arrive counts those who have come to the meeting, the caller included.
func arrive(t *testing.T, s Store) int {
	t.Helper()
	count, err := ForMeeting("meeting/", s).Add(within(t, patience), "arrivals", 1)
	require.NoError(t, err)
	return int(count)
}

func TestRanksMeetTheirOwnJobAlone(t *testing.T) {
	host, err := os.Hostname()
	require.NoError(t, err)
	const static = "TORCHELASTIC_RUN_ID=none,MASTER_PORT=29500,MASTER_ADDR="
	// Each row has the environments of one job's ranks.
	jobs := [][]string{
		{"RANK=0", "RANK=1,MASTER_ADDR= ,LCCL_JOB_ID=\n"},
		{"TORCHELASTIC_RUN_ID=a,TORCHELASTIC_RESTART_COUNT=1", "TORCHELASTIC_RUN_ID= a\n"},
		{"TORCHELASTIC_RUN_ID=A"},
		{static + "node-1.a,SLURM_JOB_ID=1,SLURM_STEP_ID=0", static + " Node-1.A.,SLURM_JOB_ID=1,SLURM_STEP_ID=1"},
		{static + "node-1.b"},
		{static + "localhost", static + "127.0.0.1", static + "::1", static + "0.0.0.0", static + host},
		{static + "[2001:DB8::1]", static + "2001:db8:0:0:0:0:0:1"},
		{static + "192.0.2.1", static + "::ffff:192.0.2.1"},
		{"MASTER_ADDR=node,MASTER_PORT=29500", "MASTER_ADDR=node,MASTER_PORT= 029500\n"},
		{"MASTER_ADDR=node,MASTER_PORT=29501"},
		{"MASTER_ADDR=node,MASTER_PORT=29500,SLURM_JOB_ID=1"},
		{"SLURM_JOB_ID=1,SLURM_STEP_ID=0,SLURM_PROCID=0", "SLURM_JOB_ID=1,SLURM_STEP_ID=0,SLURM_PROCID=1"},
		{"SLURM_JOB_ID=1,SLURM_STEP_ID=1"},
		{"SLURM_JOB_ID=2,SLURM_STEP_ID=0"},
		{"PMIX_NAMESPACE=1,PBS_JOBID=1", "PMIX_NAMESPACE=1", "PMIX_NAMESPACE=1,SLURM_JOB_ID=1,SLURM_STEP_ID=3"},
		{"PMIX_NAMESPACE=2,PBS_JOBID=1"},
		{"PBS_JOBID=1"},
		{"FLUX_JOB_ID=1"},
		{"LSB_JOBID=1,LSB_JOBINDEX=1"},
		{"LSB_JOBID=1,LSB_JOBINDEX=2"},
		{"LCCL_JOB_ID=ü 1,SLURM_JOB_ID=1", "LCCL_JOB_ID=ü 1\n," + static + "node"},
		{"LCCL_JOB_ID=" + strings.Repeat("long", 2000)},
	}
	check := func(t *testing.T, url string) {
		for _, ranks := range jobs {
			for rank, settings := range ranks {
				assert.Equal(t, rank+1, arrive(t, mustOpenWith(t, url, settings)), settings)
			}
		}
		// A job's own keys are another matter: the next job can read them.
		mustSet(t, mustOpenWith(t, url, "SLURM_JOB_ID=1"), "key", "value")
		requireValue(t, mustOpenWith(t, url, "SLURM_JOB_ID=2"), "key", "value")
	}
	t.Run("file", func(t *testing.T) { check(t, "file://"+t.TempDir()+"/store") })
	t.Run("redis", func(t *testing.T) {
		address, _ := startRedis(t)
		check(t, "redis://"+address)
	})
}

func TestANamespaceNamesTheJob(t *testing.T) {
	address, _ := startRedis(t)
	url := "redis://" + address + "?namespace="
	assert.Equal(t, 1, arrive(t, mustOpenWith(t, url+"a", "SLURM_JOB_ID=1")))
	assert.Equal(t, 2, arrive(t, mustOpenWith(t, url+"a", "SLURM_JOB_ID=2")))
	assert.Equal(t, 1, arrive(t, mustOpenWith(t, url+"b", "SLURM_JOB_ID=1")))
}

func TestRanksThatStrayToAnotherJobsPortDoNotMeetIt(t *testing.T) {
	url := "tcp://" + freeAddress(t, "127.0.0.1")
	assert.Equal(t, 1, arrive(t, mustOpenWith(t, url, "SLURM_JOB_ID=1,MASTER_ADDR=localhost")))
	for settings, want := range map[string]int{"SLURM_JOB_ID=1,MASTER_ADDR=node": 2, "SLURM_JOB_ID=2": 1} {
		c, err := OpenWithEnv(within(t, patience), url, environment(settings), want)
		require.NoError(t, err)
		assert.Equal(t, want, arrive(t, c), settings)
		require.NoError(t, c.Close())
	}
}

func TestViewsOfAStoreKeepJobsApart(t *testing.T) {
	url := "file://" + t.TempDir() + "/store"
	a, b := mustOpenWith(t, url, "SLURM_JOB_ID=1"), mustOpenWith(t, url, "SLURM_JOB_ID=2")
	assert.Equal(t, 1, arrive(t, WithPrefix("y/", WithPrefix("x/", a))))
	assert.Equal(t, 2, arrive(t, ForMeeting("x/y/", a)))
	assert.Equal(t, 1, arrive(t, WithPrefix("x/y/", b)))
	assert.Equal(t, 1, arrive(t, a))

	late := errors.New("late")
	explained := ForMeeting("", WithPrefix("x/", b)).Explain(late)
	assert.ErrorIs(t, explained, late)
	assert.Regexp(t, `SLURM_JOB_ID="2".*LCCL_JOB_ID`, explained.Error())
	assert.Equal(t, late, ForMeeting("", NewMemory()).Explain(late))
}

// ranksMeetHoweverTheySpellTheMaster borrows another test's torch store, as one takes seconds to start.
func ranksMeetHoweverTheySpellTheMaster(t *testing.T, address string) {
	_, port, _ := net.SplitHostPort(address)
	url := "file://" + t.TempDir() + "/store"
	node := environment("TORCHELASTIC_USE_AGENT_STORE=True,TORCHELASTIC_RUN_ID=none,MASTER_ADDR=127.0.0.1," +
		"MASTER_PORT=" + port)
	// The first rank stands for one on another node, which reaches the same store by another name.
	assert.Equal(t, "node-0", agreeOnMaster(t.Context(), node, "node-0"))
	c, err := OpenWithEnv(within(t, patience), url, node, 1)
	require.NoError(t, err)
	defer c.Close()
	assert.Equal(t, 1, arrive(t, mustOpenWith(t, url, "TORCHELASTIC_RUN_ID=none,MASTER_ADDR=node-0,MASTER_PORT="+port)))
	assert.Equal(t, 2, arrive(t, c))
}

func TestARankKeepsItsOwnSpellingOnceTorchrunsStoreHasGone(t *testing.T) {
	env := torchrunEnv(freeAddress(t, "127.0.0.1"), "none")
	assert.Equal(t, "own", agreeOnMaster(t.Context(), func(name string) string { return env[name] }, "own"))
}

func FuzzHostSpelling(f *testing.F) {
	for _, seed := range []string{"Node-1.", "[fe80::1%eth0]", "::ffff:10.0.0.1", "localhost"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, host string) {
		assert.Equal(t, canonicalHost(host), canonicalHost(" "+host+"\n"))
		if ip := net.ParseIP(host); ip != nil && !ip.IsLoopback() && !ip.IsUnspecified() {
			assert.Equal(t, ip.String(), canonicalHost(host))
		}
	})
}
