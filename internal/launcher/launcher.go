package launcher

import (
	"cmp"
	"fmt"
	"hash/crc32"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"lccl/backends"
	"lccl/internal/setting"
)

// A job that is given no port takes one of these, which are below those that Linux hands out itself.
const firstPort, ports = 20000, 9000

// A kind of launcher is described by the variables that it sets.
type kind struct {
	// mark shows that the launcher is at work.
	mark, rank string
	// Of each list, the first variable that is set counts.
	size, hosts []string
	// localSize counts the ranks on this host, and hostCount the hosts.
	localSize, hostCount string
	// Together, the variables of name tell the job from others.
	name []string
	// advice says how to give all ranks MASTER_ADDR and MASTER_PORT.
	advice string
}

// Each launcher comes before those that can start it, whose variables its ranks inherit.
var kinds = []kind{
	{mark: "RANK", rank: "RANK", size: []string{"WORLD_SIZE"}, advice: "or start the program with torchrun"},
	{
		mark: "OMPI_COMM_WORLD_RANK", rank: "OMPI_COMM_WORLD_RANK", size: []string{"OMPI_COMM_WORLD_SIZE"},
		localSize: "OMPI_COMM_WORLD_LOCAL_SIZE", name: []string{"PMIX_NAMESPACE"},
		advice: "as in mpirun -x MASTER_ADDR=host -x MASTER_PORT=29500",
	},
	{ // Hydra, the mpirun of MPICH and Intel MPI. Slurm may set PMI_RANK too.
		mark: "MPI_LOCALRANKID", rank: "PMI_RANK", size: []string{"PMI_SIZE"},
		localSize: "MPI_LOCALNRANKS",
		advice:    "as in mpirun -genv MASTER_ADDR host -genv MASTER_PORT 29500",
	},
	{
		mark: "SLURM_PROCID", rank: "SLURM_PROCID", size: []string{"SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"},
		hosts: []string{"SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST"}, hostCount: "SLURM_STEP_NUM_NODES",
		name:   []string{"SLURM_JOB_ID", "SLURM_STEP_ID"},
		advice: "by exporting them before srun",
	},
}

// A Process is one rank of a job.
type Process struct {
	Rank, Size int
	kind       kind
	getenv     func(string) string
}

// Read finds the launcher that started this process.
func Read(getenv func(string) string) (Process, error) {
	p := Process{getenv: getenv}
	found := slices.IndexFunc(kinds, func(k kind) bool { return p.get(k.mark) != "" })
	p.kind = kinds[max(found, 0)]
	sizeName := p.firstSet(p.kind.size)
	var rankErr, sizeErr error
	p.Rank, rankErr = strconv.Atoi(p.get(p.kind.rank))
	p.Size, sizeErr = strconv.Atoi(p.get(sizeName))
	switch {
	case rankErr != nil || sizeErr != nil || p.Rank < 0 || p.Rank >= p.Size:
		return p, invalidf("%s is %q and %s is %q: start the program with torchrun, mpirun or srun, or set RANK "+
			"and WORLD_SIZE to numbers, the first below the second", p.kind.rank, getenv(p.kind.rank), sizeName, getenv(sizeName))
	case p.kind.rank == "SLURM_PROCID" && p.Size > 1 && p.get("SLURM_STEP_ID") == "":
		// A batch script runs once, though its environment counts all of the job's tasks.
		return p, invalidf("%s is %d, but there is no SLURM_STEP_ID, so this is the only process: start it with srun",
			sizeName, p.Size)
	}
	return p, nil
}

// A Meeting says where rank 0, or torchrun, serves the job's store.
type Meeting struct {
	Host, Port string
	// Job tells the job from another that has taken the same port. It may be empty.
	Job string
}

// Meeting returns MASTER_ADDR and MASTER_PORT, and takes from the launcher what they leave out.
func (p Process) Meeting() (m Meeting, err error) {
	oneHost := p.get(p.kind.localSize) == strconv.Itoa(p.Size) || p.get(p.kind.hostCount) == "1"
	m = Meeting{Host: p.get("MASTER_ADDR"), Port: p.get("MASTER_PORT"), Job: p.job(oneHost)}
	if hosts := p.firstSet(p.kind.hosts); m.Host == "" && oneHost {
		m.Host = "127.0.0.1"
	} else if m.Host == "" && p.get(hosts) != "" {
		if m.Host = firstHost(p.get(hosts)); m.Host == "" {
			return m, invalidf("%s is %q, which is no list of hosts: set MASTER_ADDR to rank 0's", hosts, p.get(hosts))
		}
	}
	if m.Port == "" && m.Job != "" {
		m.Port = fmt.Sprint(firstPort + crc32.ChecksumIEEE([]byte(m.Job))%ports)
	}
	var missing []string
	if m.Host == "" {
		missing = append(missing, "MASTER_ADDR to rank 0's host")
	}
	if m.Port == "" {
		missing = append(missing, "MASTER_PORT to a port that is free on rank 0's host")
	}
	if missing != nil {
		return m, invalidf("the launcher does not say where the ranks meet: set %s, %s", strings.Join(missing, " and "), p.kind.advice)
	}
	return m, nil
}

// Over returns getenv with the variables from which package store learns of m.
func (m Meeting) Over(getenv func(string) string) func(string) string {
	over := map[string]string{"MASTER_ADDR": m.Host, "MASTER_PORT": m.Port, "LCCL_JOB_ID": m.Job}
	return func(name string) string { return cmp.Or(over[name], getenv(name)) }
}

func (p Process) job(oneHost bool) string {
	if given := p.get("LCCL_JOB_ID"); given != "" {
		return given
	}
	var words []string
	for _, name := range p.kind.name {
		words = append(words, p.get(name))
	}
	// Hydra names no job. On each host, one process of its own makes the sockets that it gives the ranks.
	if fd, err := strconv.Atoi(p.get("PMI_FD")); err == nil && oneHost && p.kind.rank == "PMI_RANK" {
		if maker, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil && maker.Pid > 0 {
			words = append(words, fmt.Sprint("hydra-", maker.Pid))
		}
	}
	return strings.Trim(strings.Join(words, "."), ".")
}

func (p Process) get(name string) string { return setting.Text(p.getenv, name) }

// firstSet returns the first of names that is set, or else the last.
func (p Process) firstSet(names []string) (name string) {
	for _, name = range names {
		if p.get(name) != "" {
			break
		}
	}
	return name
}

func invalidf(format string, args ...any) error {
	return backends.Faultf(backends.ErrInvalid, nil, format, args...)
}
