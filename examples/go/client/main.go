// A client with nothing but generated stubs: memory, a tool, a task and an error's details.
package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"log"
	"os"
	"strings"

	pb "example.com/hailwire/gen/hailwire/v1"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
)

func main() {
	target := strings.TrimPrefix(cmp.Or(os.Getenv("HAILWIRE_URL"), "127.0.0.1:5201"), "grpc://")
	conn := must(grpc.NewClient(target, grpc.WithTransportCredentials(insecure.NewCredentials())))
	defer conn.Close()
	ctx := metadata.AppendToOutgoingContext(context.Background(), "x-api-key", os.Getenv("HAILWIRE_KEY"))

	memory := pb.NewMemoryServiceClient(conn)
	must(memory.SaveMemory(ctx, &pb.SaveMemoryRequest{Content: "Go was born in 2009"}))
	for _, found := range must(memory.SearchMemories(ctx, &pb.SearchMemoriesRequest{Query: "born"})).Results {
		fmt.Println("found:", found.Memory.Content)
	}

	greeting := must(pb.NewToolServiceClient(conn).CallTool(ctx, &pb.CallToolRequest{
		Tool:  "greeter.greet",
		Input: &pb.CallToolRequest_ArgumentsJson{ArgumentsJson: `{"name": "Go"}`},
	}))
	fmt.Println("tool:", greeting.ResultJson)

	tasks := pb.NewTaskServiceClient(conn)
	message := &pb.Message{Parts: []*pb.Part{{Content: &pb.Part_Text{Text: "green tea"}}}}
	id := must(tasks.StartTask(ctx, &pb.StartTaskRequest{Agent: "orders", Message: message})).Task.Id
	watch := must(tasks.WatchTask(ctx, &pb.WatchTaskRequest{Id: id}))
	for news, err := watch.Recv(); err != io.EOF; news, err = watch.Recv() {
		for _, entry := range must(news, err).Entries {
			fmt.Println("task:", entry.Kind, entry.Payload.GetJson())
			if entry.Kind == pb.EntryKind_ENTRY_KIND_PROMPTED && entry.Prompt.Subject == "orders.send_receipt" {
				must(tasks.ApproveCall(ctx, &pb.ApproveCallRequest{Id: id, PromptId: entry.Prompt.Id, IsApproved: true}))
			}
		}
	}

	_, err := memory.SaveMemory(ctx, &pb.SaveMemoryRequest{})
	for _, detail := range status.Convert(err).Details() {
		if bad, ok := detail.(*errdetails.BadRequest); ok {
			for _, violation := range bad.FieldViolations {
				fmt.Println("error:", status.Code(err), violation.Field, violation.Description)
			}
		}
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
