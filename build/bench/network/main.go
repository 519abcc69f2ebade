package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/exec"
	"sync"
	"syscall"
	"time"
)

// A job is a command, and the hosts that it runs on.
type job struct {
	shape
	hosts, ranksPerHost int
	command             []string
}

func main() {
	log.SetFlags(0)
	log.SetPrefix("network: ")
	var j job
	flag.IntVar(&j.hosts, "hosts", 2, "how many hosts")
	flag.IntVar(&j.ranksPerHost, "ranks-per-host", 1, "how many copies of the command each host runs")
	flag.Float64Var(&j.rate, "mbits", 2000, "each host's rate in each direction, in Mbit/s")
	flag.Float64Var(&j.flowRate, "flow-mbits", 0, "the limit for one connection, in Mbit/s (default: none)")
	flag.DurationVar(&j.roundTrip, "rtt", time.Millisecond, "the round trip")
	flag.Parse()
	j.command = flag.Args()
	if err := j.run(context.Background()); errors.Is(err, os.ErrPermission) && os.Geteuid() != 0 {
		log.Fatalf("%v: the emulated network needs root", err)
	} else if err != nil {
		log.Fatal(err)
	}
}

func (j job) check() error {
	switch {
	case len(j.command) == 0:
		return errors.New("there is no command to run: see -help")
	case j.hosts < 1 || j.hosts > maxHosts || j.ranksPerHost < 1:
		return fmt.Errorf("there must be 1 to %d hosts, and at least one rank on each", maxHosts)
	case !(j.rate >= 1) || !(j.flowRate >= 1 || j.flowRate == 0): // NaN too
		return errors.New("a rate must be at least 1 Mbit/s")
	case j.roundTrip < 0:
		return errors.New("the round trip is negative")
	}
	return nil
}

// run returns when all ranks have ended. The first that fails ends the others.
func (j job) run(ctx context.Context) error {
	if err := j.check(); err != nil {
		return err
	}
	var hosts []host
	defer func() {
		for _, h := range hosts {
			h.close()
		}
	}()
	for i := range j.hosts {
		h, err := newHost(addressOf(i))
		if err != nil {
			return err
		}
		hosts = append(hosts, h)
	}

	ctx, stop := context.WithCancelCause(ctx)
	var switching, ranks sync.WaitGroup
	defer switching.Wait()
	defer stop(nil)
	switching.Go(func() { stop(forward(ctx, j.shape, hosts)) })
	for rank := range j.hosts * j.ranksPerHost {
		ranks.Go(func() {
			if err := hosts[rank/j.ranksPerHost].run(j.process(ctx, rank).Run); err != nil {
				stop(fmt.Errorf("rank %d: %w", rank, err))
			}
		})
	}
	ranks.Wait()
	return context.Cause(ctx)
}

func (j job) process(ctx context.Context, rank int) *exec.Cmd {
	host := rank / j.ranksPerHost
	cmd := exec.CommandContext(ctx, j.command[0], j.command[1:]...)
	cmd.Stdout, cmd.Stderr, cmd.Env = os.Stdout, os.Stderr, os.Environ()
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	for name, value := range map[string]any{
		"RANK": rank, "WORLD_SIZE": j.hosts * j.ranksPerHost,
		"LOCAL_RANK": rank % j.ranksPerHost, "LOCAL_WORLD_SIZE": j.ranksPerHost,
		"MASTER_ADDR": addressOf(0), "MASTER_PORT": 29500, "HOST_ADDRESS": addressOf(host),
		"LCCL_HOST_ID": fmt.Sprint("host", host), "LCCL_SOCKET_IFNAME": deviceName, "GLOO_SOCKET_IFNAME": deviceName,
	} {
		cmd.Env = append(cmd.Env, fmt.Sprintf("%s=%v", name, value))
	}
	return cmd
}
