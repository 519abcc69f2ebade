package processgroup

import (
	"path/filepath"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"

	"lccl/backends"
)

func launchedBySlurm(job, rank int) Options {
	return Options{Timeout: hang, Getenv: settings(map[string]string{
		"SLURM_JOB_ID": strconv.Itoa(job), "RANK": strconv.Itoa(rank), "WORLD_SIZE": "2",
	})}
}

func TestJobsThatShareAStoreKeepTheirOwnRanks(t *testing.T) {
	url := "file://" + filepath.Join(t.TempDir(), "store")
	together(6, func(i int) {
		job := 1 + i/2
		g, err := FromEnv(t.Context(), url, launchedBySlurm(job, i%2))
		if assert.NoError(t, err) {
			sum := []int64{int64(job)}
			assert.NoError(t, g.Do(t.Context(), AllReduce(Slice(sum), Sum)))
			assert.EqualValues(t, 2*job, sum[0])
			assert.NoError(t, g.Close())
		}
	})
}

func TestRanksOfDifferentJobsAreToldWhyTheyDidNotMeet(t *testing.T) {
	url := "file://" + filepath.Join(t.TempDir(), "store")
	together(2, func(rank int) {
		options := launchedBySlurm(17+rank, rank)
		options.Timeout = 4 * brief
		_, err := FromEnv(t.Context(), url, options)
		assertFault(t, err, backends.ErrTimeout, 1-rank)
		assert.ErrorContains(t, err, `this rank's job is SLURM_JOB_ID="`+strconv.Itoa(17+rank)+`"`)
	})
}
