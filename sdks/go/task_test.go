package hailwire_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	hailwire "example.com/hailwire/sdks/go"
	pb "example.com/hailwire/sdks/go/gen/hailwire/v1"
)

func TestInputIsTypedAndTasksAreListed(t *testing.T) {
	agent, name := newAgent(t)
	hailwire.AddTask(agent, "weigh", func(task *hailwire.Task, in parcel) (parcel, error) {
		err := task.Metadata(&in)
		return in, err
	})
	server.Serve(t, agent)
	labels := map[string]string{"customer": "c7"}
	options := []hailwire.StartOption{hailwire.WithLabels(labels), hailwire.WithMetadata(map[string]int{"grams": 5})}

	for _, input := range []any{parcel{Item: "tea"}, `{"item": "tea"}`} {
		equal(t, must(hailwire.RunTask[parcel](t.Context(), mesh, name, input, options...)), parcel{Item: "tea", Grams: 5})
	}
	_, err := mesh.Start(t.Context(), name, "tea")
	is(t, err, hailwire.ErrInvalidArgument)
	_, err = hailwire.RunTask[parcel](t.Context(), mesh, name, `{"item": "tea", "scanner": "no address"}`)
	is(t, err, hailwire.ErrTaskFailed)
	is(t, err, hailwire.ErrInvalidArgument)

	equal(t, len(all(mesh.Tasks(t.Context(), &pb.ListTasksRequest{Agent: name, Labels: labels, PageSize: 1}))), 2)
}

func TestPeopleAnswerApproveAndDeny(t *testing.T) {
	var runCount atomic.Int32
	run, _ := start(t, func(task *hailwire.Task) (*pb.Message, error) {
		runCount.Add(1)
		item := must(task.Ask("What?")).Text()
		denial := task.Approval("ship", parcel{Item: item})
		if err := errors.Join(task.Approval("ship", parcel{Item: item}), task.Emit("shipped")); err != nil {
			return nil, err
		}
		return hailwire.Reply(fmt.Sprintln(item, errors.Is(denial, hailwire.ErrPermissionDenied)))
	})
	awaitEntry(t, run, pb.EntryKind_ENTRY_KIND_PARKED)

	is(t, run.Answer(t.Context(), "", "tea"), nil)
	is(t, run.Deny(t.Context(), promptOf(t, run, pb.PromptKind_PROMPT_KIND_APPROVAL).Id, "not yet"), nil)
	prompt := promptOf(t, run, pb.PromptKind_PROMPT_KIND_APPROVAL)
	contains(t, prompt.ArgumentsJson, "tea")
	is(t, run.Approve(t.Context(), prompt.Id), nil)

	equal(t, resultOf[string](t, run), "tea true\n")
	equal(t, must(run.Get(t.Context())).Artifacts[0].Parts[0].GetText(), "shipped")
	equal(t, runCount.Load(), 1) // A parked handler goes on with no replay.
}

func TestNeitherARetryNorRecoverSwallowsAnUnknownOutcome(t *testing.T) {
	var payments atomic.Int32
	bank := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {
		payments.Add(1)
		panic(http.ErrAbortHandler) // It hangs up without an answer.
	}))
	defer bank.Close()
	type payment struct{ Euros, APIKey string }
	pay := func(context.Context, payment) (int, error) {
		_, err := bank.Client().Post(bank.URL, "", nil)
		return 0, err
	}
	run, _ := start(t, func(task *hailwire.Task) (receipt int, err error) {
		try := func() {
			defer func() { _ = recover() }()
			receipt, err = hailwire.Step(task, "pay", pay, payment{"7", "hunter2"})
		}
		defer func() {
			if receipt == 0 {
				try()
			}
		}()
		for try(); err != nil; try() {
		}
		return receipt, err
	})

	prompt := promptOf(t, run, pb.PromptKind_PROMPT_KIND_UNKNOWN_OUTCOME)
	equal(t, prompt.ArgumentsJson, `{"APIKey":"**********","Euros":"7"}`)
	_, err := run.Resolve(t.Context(), prompt.Id, hailwire.ResolveDone, "not a number")
	is(t, err, hailwire.ErrInvalidArgument)
	must(run.Resolve(t.Context(), prompt.Id, hailwire.ResolveDone, 42))

	equal(t, resultOf[int](t, run), 42)
	equal(t, payments.Load(), 1)
}

func TestErrorsSteerRetries(t *testing.T) {
	run, _ := start(t, func(task *hailwire.Task) (counts []int, _ error) {
		retry := hailwire.WithRetry(hailwire.Retry{Tries: 3, First: time.Millisecond, Never: []error{errDeclined}})
		slowly := hailwire.WithRetry(hailwire.Retry{Tries: 2, First: time.Hour})
		for _, each := range []struct {
			err    error
			policy hailwire.StepOption
		}{
			{http.ErrNoCookie, retry},
			{errDeclined, retry},
			{hailwire.Permanent(http.ErrNoCookie), retry},
			{hailwire.RetryAfter(http.ErrNoCookie, time.Millisecond), slowly},
		} {
			count := 0
			_, err := hailwire.Step(task, "try", func(context.Context, none) (none, error) {
				count++
				return none{}, fmt.Errorf("paying: %w", each.err)
			}, none{}, each.policy)
			if !errors.Is(err, hailwire.ErrStepFailed) || errors.Is(err, errDeclined) != (each.err == errDeclined) {
				return nil, fmt.Errorf("wrong error: %v", err)
			}
			counts = append(counts, count)
		}
		return counts, nil
	})

	equal(t, resultOf[[]int](t, run), []int{3, 1, 1, 2})
}

func TestMisuseGetsAClearError(t *testing.T) {
	run, _ := start(t, func(task *hailwire.Task) (faults []string, _ error) {
		note := func(_ any, err error) { faults = append(faults, fmt.Sprint(err)) }
		foreign := make(chan error)
		go func() { foreign <- task.Sleep(0) }()
		note(nil, <-foreign)
		note(hailwire.Step(task, "outer", func(context.Context, int) (int, error) { return hailwire.Step(task, "inner", echo[int], 1) }, 1))
		note(hailwire.Step(task, "input", echo[func()], func() {}))
		note(hailwire.Step(task, "result", func(context.Context, int) (chan int, error) { return nil, nil }, 1))
		note(hailwire.Step(task, "large", echo[string], strings.Repeat("x", 5<<20), hailwire.ReadOnly()))
		note(hailwire.Step(task, "undo", echo[int], 1, hailwire.WithUndo(func(context.Context, string) error { return nil })))
		note(hailwire.Step(task, "panic", func(context.Context, int) (int, error) { panic("no") }, 1, hailwire.ReadOnly(), hailwire.WithRetry(hailwire.Retry{Tries: 1})))
		note(hailwire.Step(task, "", echo[int], 1))
		return faults, nil
	})

	faults := resultOf[[]string](t, run)
	for i, part := range []string{
		"hailwire.Go", "used in a step", "cannot write the input", "cannot be stored", "upload it as a file",
		"its undo takes a string", "panicked", "printable text",
	} {
		contains(t, faults[i], part)
	}
}

func TestAPanicInABranchFailsOnlyItsTask(t *testing.T) {
	run, _ := start(t, func(task *hailwire.Task) (none, error) {
		hailwire.Go(task, func() (none, error) { panic("no") })
		return none{}, task.Sleep(time.Hour)
	})

	contains(t, run.Result(t.Context(), nil).Error(), "panicked")
}

func TestBranchesThatWaitForEachOtherFail(t *testing.T) {
	run, _ := start(t, func(task *hailwire.Task) (none, error) {
		var itself *hailwire.Future[none]
		itself = hailwire.Go(task, func() (none, error) { return itself.Await() })
		return itself.Await()
	})

	contains(t, run.Result(t.Context(), nil).Error(), "waiting for each other")
}

func TestReplayRepeatsTheOrderOfManyBranches(t *testing.T) {
	var stepCount atomic.Int32
	orders := make(chan string, 2)
	handler := func(task *hailwire.Task) (none, error) {
		order := ""
		var futures []*hailwire.Future[none]
		for n := range 200 {
			futures = append(futures, hailwire.Go(task, func() (none, error) {
				for range 3 { // They all have one name and one input.
					count := must(hailwire.Step(task, "count", func(context.Context, none) (int32, error) { return stepCount.Add(1), nil }, none{}, hailwire.ReadOnly()))
					order += fmt.Sprintf("%d:%d ", n, count)
				}
				return none{}, nil
			}))
		}
		must(hailwire.AwaitAll(futures...))
		orders <- order
		return hailwire.Receive[none](task, "end")
	}
	run, first := start(t, handler)
	awaitEntry(t, run, pb.EntryKind_ENTRY_KIND_RECEIVE)

	first.Close()
	serve(t, handler)
	is(t, run.Signal(t.Context(), "end", nil), nil)

	resultOf[none](t, run)
	equal(t, <-orders, <-orders)
	equal(t, stepCount.Load(), 600)
}

func TestACanceledEffectIsNotRepeated(t *testing.T) {
	var payments atomic.Int32
	mayEnd := make(chan none)
	run, _ := start(t, func(task *hailwire.Task) (int32, error) {
		pay := func() (int32, error) {
			return hailwire.Step(task, "pay", func(context.Context, int) (int32, error) { <-mayEnd; return payments.Add(1), nil }, 7)
		}
		payment := hailwire.Go(task, pay)
		must(hailwire.WaitAny(task, payment, hailwire.Go(task, func() (none, error) { return none{}, task.Sleep(0) })))
		payment.Cancel()
		if _, err := payment.Await(); !errors.Is(err, hailwire.ErrCanceled) {
			return 0, fmt.Errorf("wrong error: %v", err)
		}
		close(mayEnd)
		return pay()
	})

	equal(t, resultOf[int32](t, run), 1)
	equal(t, payments.Load(), 1)
}

func TestAResultOfAnotherTypeWaitsForAPerson(t *testing.T) {
	run, first := start(t, func(task *hailwire.Task) (none, error) {
		must(hailwire.Step(task, "read", func(context.Context, none) (string, error) { return "seven", nil }, none{}))
		return hailwire.Receive[none](task, "end")
	})
	awaitEntry(t, run, pb.EntryKind_ENTRY_KIND_RECEIVE)
	first.Close()
	serve(t, func(task *hailwire.Task) (int, error) {
		count := must(hailwire.Step(task, "read", func(context.Context, none) (int, error) { return 0, nil }, none{}))
		_, err := hailwire.Receive[none](task, "end")
		return count, err
	})
	is(t, run.Signal(t.Context(), "end", nil), nil)

	must(run.Resolve(t.Context(), promptOf(t, run, pb.PromptKind_PROMPT_KIND_CHANGED_CODE).Id, hailwire.ResolveDone, 7))

	equal(t, resultOf[int](t, run), 7)
}

func TestACancelUndoesThenCleansUp(t *testing.T) {
	agent, name := newAgent(t)
	events := make(chan string, 9)
	hailwire.AddTask(agent, "run", func(task *hailwire.Task, _ any) (none, error) {
		must(hailwire.Step(task, "reserve", echo[parcel], parcel{Item: "tea"}, hailwire.WithUndo(func(_ context.Context, p parcel) error {
			events <- "released " + p.Item
			return nil
		})))
		return hailwire.Receive[none](task, "never")
	})
	agent.OnCancel(func(_ *hailwire.Task, id string) error { events <- id; return nil })
	server.Serve(t, agent)
	run := must(mesh.Start(t.Context(), name, nil))
	awaitEntry(t, run, pb.EntryKind_ENTRY_KIND_RECEIVE)

	is(t, run.Cancel(t.Context(), "no longer wanted"), nil)

	is(t, run.Result(t.Context(), nil), hailwire.ErrCanceled)
	equal(t, []string{<-events, <-events}, []string{"released tea", run.ID})
}

func TestFollowGoesThroughRestartsToARejection(t *testing.T) {
	agent, name := newAgent(t)
	hailwire.AddTask(agent, "count", func(task *hailwire.Task, n int) (none, error) {
		if err := task.Progress(fmt.Sprint(n)); err != nil || n == 3 {
			return none{}, task.Reject("enough")
		}
		return none{}, task.Restart(n + 1)
	})
	server.Serve(t, agent)
	run := must(mesh.Start(t.Context(), name, 1))

	said := ""
	for _, update := range all(run.Follow(t.Context())) {
		said += update.Text()
	}
	equal(t, said, "123enough")
	equal(t, must(run.Get(t.Context())).State, pb.TaskState_TASK_STATE_REJECTED)
}

func TestAFailedTaskIsRetriedForkedAndDeleted(t *testing.T) {
	var tries atomic.Int32
	run, _ := start(t, func(task *hailwire.Task) (int32, error) {
		count, err := hailwire.Step(task, "count", func(context.Context, none) (int32, error) {
			if tries.Add(1) == 1 {
				return 0, hailwire.Permanent(errDeclined)
			}
			return tries.Load(), nil
		}, none{}, hailwire.ReadOnly())
		if err != nil {
			return 0, fmt.Errorf("counting: %w", err)
		}
		return count, nil
	})
	is(t, run.Result(t.Context(), nil), errDeclined)

	is(t, run.Retry(t.Context()), nil)
	equal(t, resultOf[int](t, run), 2)
	equal(t, resultOf[int](t, must(run.Fork(t.Context(), "count"))), 3)
	is(t, run.Delete(t.Context()), nil)
	is(t, run.Result(t.Context(), nil), hailwire.ErrNotFound)
}

func TestASignalURLTakesAWebhook(t *testing.T) {
	run, _ := start(t, func(task *hailwire.Task) (parcel, error) {
		must(hailwire.Step(task, "subscribe", func(_ context.Context, url string) (none, error) {
			return none{}, must(http.Post(url, "application/json", strings.NewReader(`{"item": "tea"}`))).Body.Close()
		}, must(task.SignalURL("packed"))))
		return hailwire.Receive[parcel](task, "packed")
	})

	equal(t, resultOf[parcel](t, run).Item, "tea")
}

func TestForgettingAMemoryErasesTheStepThatCitedIt(t *testing.T) {
	memory := must(mesh.Memory().SaveMemory(t.Context(), &pb.SaveMemoryRequest{Content: "the door code is 4711"})).Memory
	run, _ := start(t, func(task *hailwire.Task) (bool, error) {
		found, err := hailwire.Step(task, "recall", func(ctx context.Context, id string) (*pb.Memory, error) {
			hailwire.StepOf(ctx).Cite(id)
			response, err := hailwire.MeshOf(ctx).Memory().GetMemory(ctx, &pb.GetMemoryRequest{Id: id})
			return response.GetMemory(), err
		}, memory.Id, hailwire.ReadOnly())
		return found.GetCreateTime().AsTime().Equal(memory.CreateTime.AsTime()), err
	})
	equal(t, resultOf[bool](t, run), true)
	journal := func() string { return fmt.Sprint(all(run.Watch(t.Context(), 0))) }
	contains(t, journal(), "code is 4711")

	must(mesh.Memory().ForgetMemory(t.Context(), &pb.ForgetMemoryRequest{Id: memory.Id}))

	equal(t, strings.Contains(journal(), "code is 4711"), false)
}

func TestAnAllowanceBoundsCallsAndTokens(t *testing.T) {
	agent, name := newAgent(t)
	hailwire.AddTool(agent, "echo", echo[none])
	denials := make(chan error, 1)
	hailwire.AddTask(agent, "run", func(task *hailwire.Task, _ any) (none, error) {
		_, err := hailwire.Call[none](task, name+".echo", nil)
		denials <- err
		return none{}, errors.Join(task.Charge(11), task.Sleep(time.Hour))
	})
	server.Serve(t, agent)

	caps := hailwire.WithAllowance(hailwire.Allowance{Tools: []string{}, Tokens: new(uint64(10))})
	_, err := hailwire.RunTask[none](t.Context(), mesh, name, nil, caps)

	is(t, <-denials, hailwire.ErrPermissionDenied)
	is(t, err, hailwire.ErrResourceExhausted)
}

func TestAStepWhoseResultWouldLoseAFieldDoesNotRun(t *testing.T) {
	type line struct{ cents int }
	type base struct{ ID string }
	type receipt struct {
		base
		When  time.Time
		Next  *receipt
		Asked strings.Builder // A library's unexported fields are its own affair.
		cache int             `json:"-"`
	}
	run, _ := start(t, func(task *hailwire.Task) ([]string, error) {
		_, refusal := hailwire.Step(task, "pay", func(context.Context, none) (map[string][]*line, error) {
			t.Error("the step ran")
			return map[string][]*line{"tea": {{cents: 7}}}, nil
		}, none{})
		kept, err := hailwire.Step(task, "keep", echo, &receipt{base: base{"r1"}, cache: 1})
		return []string{fmt.Sprint(refusal), kept.ID}, err
	})

	result := resultOf[[]string](t, run)
	contains(t, result[0], "unexported field line.cents")
	equal(t, result[1], "r1")
}
