package main

// #include "bridge.h"
import "C"

import (
	"cmp"
	"context"
	"errors"
	"strconv"
	"unsafe"

	"lccl/internal/binding"
	"lccl/internal/rendezvous"
	"lccl/processgroup"
	"lccl/store"
)

//export lcclgo_group_create
func lcclgo_group_create(
	handle C.lccl_store, rank, size C.int, options *C.const_group_options, out *C.lccl_group,
) C.lccl_status {
	return withHandle(stores.get, handle, func(s store.Client) error {
		return create(options, out, func(ctx context.Context, o processgroup.Options) (*processgroup.Group, error) {
			return processgroup.New(ctx, s, int(rank), int(size), o)
		})
	})
}

//export lcclgo_group_create_from_env
func lcclgo_group_create_from_env(url *C.const_char, options *C.const_group_options, out *C.lccl_group) C.lccl_status {
	return export(func() error {
		return create(options, out, func(ctx context.Context, o processgroup.Options) (*processgroup.Group, error) {
			return processgroup.FromEnv(ctx, C.GoString(url), o)
		})
	})
}

//export lcclgo_group_split
func lcclgo_group_split(
	handle C.lccl_group, color, key C.int, options *C.const_group_options, out *C.lccl_group,
) C.lccl_status {
	return withGroup(handle, func(parent *processgroup.Group) error {
		return create(options, out, func(ctx context.Context, o processgroup.Options) (*processgroup.Group, error) {
			return parent.Split(ctx, int(color), int(key), o)
		})
	})
}

//export lcclgo_group_subgroup
func lcclgo_group_subgroup(
	handle C.lccl_group, first *C.const_int, n C.size_t, meeting C.lccl_store, options *C.const_group_options, out *C.lccl_group,
) C.lccl_status {
	return withGroup(handle, func(parent *processgroup.Group) error {
		return create(options, out, func(ctx context.Context, o processgroup.Options) (*processgroup.Group, error) {
			members, err := ints(&first, n, "members")
			var s store.Store
			if err == nil && meeting != 0 {
				s, err = stores.get(uint64(meeting))
			}
			if err != nil {
				return nil, err
			}
			return parent.Subgroup(ctx, members, s, o)
		})
	})
}

//export lcclgo_group_create_in_job
func lcclgo_group_create_in_job(
	world C.lccl_group, first *C.const_group, n C.size_t, meeting C.lccl_store, rank, size C.int,
	options *C.const_group_options, out *C.lccl_group,
) C.lccl_status {
	return withHandle(stores.get, meeting, func(s store.Client) error {
		return create(options, out, func(ctx context.Context, o processgroup.Options) (*processgroup.Group, error) {
			others, err := array(&first, n, "others")
			if err != nil {
				return nil, err
			}
			var job processgroup.Job
			job.World, _ = groups.get(uint64(world)) // one that has been destroyed is nil
			for _, handle := range others {
				if other, err := groups.get(uint64(handle)); err == nil {
					job.Others = append(job.Others, other)
				}
			}
			return job.NewGroup(ctx, s, int(rank), int(size), o)
		})
	})
}

//export lcclgo_store_meet
func lcclgo_store_meet(handle C.lccl_store, rank, size C.int, options *C.const_group_options, out *C.char) C.lccl_status {
	return export(func() error {
		s, storeErr := stores.get(uint64(handle))
		o, optionsErr := optionsFrom(options)
		switch err := cmp.Or(storeErr, optionsErr); {
		case err != nil:
			return err
		case out == nil:
			return null("name")
		case o.Timeout < 0:
			return invalidf("the timeout is negative: %v", o.Timeout)
		}
		return interrupterIn(options).run(func(ctx context.Context) error {
			ctx, cancel := context.WithTimeout(ctx, cmp.Or(o.Timeout, processgroup.DefaultTimeout))
			defer cancel()
			name, err := rendezvous.Name(ctx, store.ForMeeting("name/"+strconv.Quote(o.Name)+"/", s), int(rank), int(size))
			copy(unsafe.Slice((*byte)(unsafe.Pointer(out)), C.LCCL_MEETING_NAME_SIZE), name+"\x00")
			return asStoreError(err)
		})
	})
}

//export lcclgo_group_shrink
func lcclgo_group_shrink(
	handle C.lccl_group, exclude *C.const_int, n C.size_t, options *C.const_group_options, out *C.lccl_group,
) C.lccl_status {
	return withGroup(handle, func(parent *processgroup.Group) error {
		return create(options, out, func(ctx context.Context, o processgroup.Options) (*processgroup.Group, error) {
			excluded, err := ints(&exclude, n, "exclude")
			if err != nil {
				return nil, err
			}
			return parent.Shrink(ctx, o, excluded...)
		})
	})
}

type builder func(context.Context, processgroup.Options) (*processgroup.Group, error)

func create(options *C.lccl_group_options, out *C.lccl_group, build builder) error {
	if out == nil {
		return null("group")
	}
	*out = 0
	o, err := optionsFrom(options)
	if err != nil {
		return err
	}
	done, err := reserveForGroup()
	if err != nil {
		return err
	}
	defer done()
	var g *processgroup.Group
	err = interrupterIn(options).run(func(ctx context.Context) (err error) {
		g, err = build(ctx, o)
		return err
	})
	if err != nil && g != nil { // it was made just as the caller gave up
		return errors.Join(err, g.Close())
	}
	if g != nil {
		leaveGroupsAtExit()
		*out = C.lccl_group(groups.add(g))
	}
	return err
}

func interrupterIn(options *C.lccl_group_options) interrupter {
	if options == nil {
		return interrupter{}
	}
	return interrupter{options.interrupted, &options.interrupted_context}
}

func optionsFrom(options *C.lccl_group_options) (o processgroup.Options, err error) {
	o.Getenv = getenv
	if options == nil {
		return o, nil
	}
	if o.NCCL, err = ncclConfigIn(options); err != nil { // which checks the size
		return o, err
	}
	o.Name, o.Timeout = C.GoString(options.name), milliseconds(options.timeout_ms)
	o.GlobalRanks, err = ints(&options.global_ranks, options.num_global_ranks, "global_ranks")
	return o, err
}

func withGroup(handle C.lccl_group, body func(*processgroup.Group) error) C.lccl_status {
	return withHandle(groups.get, handle, body)
}

//export lcclgo_group_get_info
func lcclgo_group_get_info(handle C.lccl_group, info *C.lccl_group_info) C.lccl_status {
	return withGroup(handle, func(g *processgroup.Group) error {
		if err := checkStruct(info, "lccl_group_info"); err != nil {
			return err
		}
		info.rank, info.num_ranks = C.int(g.Rank()), C.int(g.Size())
		info.sequence, info.timeout_ms = C.uint64_t(g.Sequence()), C.int64_t(g.Timeout().Milliseconds())
		if info.blocking_wait = 0; binding.Of(g).BlockingWait {
			info.blocking_wait = 1
		}
		return nil
	})
}

//export lcclgo_group_get_global_ranks
func lcclgo_group_get_global_ranks(handle C.lccl_group, out *C.int, n C.size_t) C.lccl_status {
	return withGroup(handle, func(g *processgroup.Group) error {
		if n != C.size_t(g.Size()) {
			return invalidf("the group has %d ranks, not %d", g.Size(), n)
		}
		ranks, err := array(&out, n, "ranks")
		for r, global := range g.GlobalRanks()[:len(ranks)] {
			ranks[r] = C.int(global)
		}
		return err
	})
}

//export lcclgo_group_on_failure
func lcclgo_group_on_failure(handle C.lccl_group, callback C.lccl_work_callback, context C.uintptr_t) C.lccl_status {
	return withGroup(handle, func(g *processgroup.Group) error {
		if callback == nil {
			return null("callback")
		}
		g.OnFailure(func(err error) {
			defer takeCallbackThread()()
			callBack(callback, context, err)
		})
		return nil
	})
}

//export lcclgo_group_check
func lcclgo_group_check(handle C.lccl_group) C.lccl_status {
	return withGroup(handle, (*processgroup.Group).Err)
}

//export lcclgo_group_set_timeout
func lcclgo_group_set_timeout(handle C.lccl_group, timeout C.int64_t) C.lccl_status {
	return withGroup(handle, func(g *processgroup.Group) error { return g.SetTimeout(milliseconds(timeout)) })
}

//export lcclgo_group_abort
func lcclgo_group_abort(handle C.lccl_group, reason *C.const_char) C.lccl_status {
	return withGroup(handle, func(g *processgroup.Group) error {
		g.Abort(C.GoString(reason))
		return nil
	})
}

//export lcclgo_group_connect_device
func lcclgo_group_connect_device(handle C.lccl_group, launch *C.const_launch) C.lccl_status {
	return withGroup(handle, func(g *processgroup.Group) error {
		if err := checkLaunch(launch); err != nil {
			return err
		}
		return interrupterOf(launch).run(func(ctx context.Context) error { return g.ConnectDevice(ctx, int(launch.device)) })
	})
}

//export lcclgo_group_describe_device
func lcclgo_group_describe_device(handle C.lccl_group, device C.int, text **C.char) C.lccl_status {
	return withGroup(handle, func(g *processgroup.Group) error {
		if text == nil {
			return null("text")
		}
		*text = C.CString(g.DescribeDevice(int(device)))
		return nil
	})
}
