// An agent that is a plain gRPC server. It registers its address, and Hailwire dials it.
package main

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/subtle"
	"encoding/json"
	"log"
	"net"
	"os"
	"strconv"
	"strings"
	"time"

	pb "example.com/hailwire/gen/hailwire/v1"
	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"
)

var token = cmp.Or(os.Getenv("AGENT_TOKEN"), rand.Text())

var card = &pb.AgentCard{Name: "words", Description: "Counts words.", Tools: []*pb.Tool{{
	Name:            "words.count",
	Description:     "Count the words in a text.",
	InputSchemaJson: `{"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}`,
	Effect:          pb.Effect_EFFECT_READ_ONLY,
}}}

type words struct {
	pb.UnimplementedToolServiceServer
}

func (words) ListTools(context.Context, *pb.ListToolsRequest) (*pb.ListToolsResponse, error) {
	return &pb.ListToolsResponse{Tools: card.Tools}, nil
}

func (words) CallTool(_ context.Context, request *pb.CallToolRequest) (*pb.CallToolResponse, error) {
	if request.Tool != "words.count" {
		return nil, status.Errorf(codes.NotFound, "no tool %.200q; try words.count", request.Tool)
	}
	arguments := request.GetArguments().AsMap()
	if json.Unmarshal([]byte(cmp.Or(request.GetArgumentsJson(), "{}")), &arguments) != nil || arguments == nil {
		return nil, invalid("arguments_json", "must be a JSON object")
	}
	text, ok := arguments["text"].(string)
	if !ok {
		return nil, invalid("text", "is required, as a string")
	}
	return &pb.CallToolResponse{ResultJson: strconv.Itoa(len(strings.Fields(text)))}, nil
}

func invalid(field, fault string) error {
	bad := &errdetails.BadRequest{FieldViolations: []*errdetails.BadRequest_FieldViolation{{Field: field, Description: fault}}}
	detailed, err := status.New(codes.InvalidArgument, field+": "+fault).WithDetails(bad)
	return cmp.Or(err, detailed.Err())
}

// Anyone can reach the port, but only Hailwire has been given the token.
func checkToken(ctx context.Context, request any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
	given := strings.Join(metadata.ValueFromIncomingContext(ctx, "authorization"), ",")
	if subtle.ConstantTimeCompare([]byte(given), []byte("Bearer "+token)) != 1 {
		return nil, status.Error(codes.Unauthenticated, "send the token that this agent registered")
	}
	return next(ctx, request)
}

// holdLease registers, and renews until the lease has ended, as it does when the server restarts.
func holdLease(registry pb.RegistryServiceClient, url string) error {
	ctx := metadata.AppendToOutgoingContext(context.Background(), "x-api-key", os.Getenv("HAILWIRE_KEY"))
	lease, err := registry.RegisterAgent(ctx, &pb.RegisterAgentRequest{Card: card, Url: url, Token: token})
	if err != nil {
		return err
	}
	log.Print("registered")
	for err == nil || status.Code(err) == codes.Unavailable { // A lease can outlast an outage.
		time.Sleep(time.Duration(lease.LeaseMs) * time.Millisecond / 3)
		_, err = registry.RenewLease(ctx, &pb.RenewLeaseRequest{LeaseId: lease.LeaseId})
	}
	return err
}

func main() {
	listener, err := net.Listen("tcp", cmp.Or(os.Getenv("AGENT_LISTEN"), "127.0.0.1:0"))
	if err != nil {
		log.Fatal(err)
	}
	target := strings.TrimPrefix(cmp.Or(os.Getenv("HAILWIRE_URL"), "127.0.0.1:5201"), "grpc://")
	conn, err := grpc.NewClient(target, grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		log.Fatal(err)
	}
	url := "grpc://" + listener.Addr().String()
	log.Print("listening on ", url)
	go func() {
		for ; ; time.Sleep(time.Second) {
			log.Print(holdLease(pb.NewRegistryServiceClient(conn), url))
		}
	}()
	server := grpc.NewServer(grpc.UnaryInterceptor(checkToken))
	pb.RegisterToolServiceServer(server, words{})
	log.Fatal(server.Serve(listener))
}
