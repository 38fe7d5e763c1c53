"""A graph network takes an object, with any number of nodes and edges. PyTorch Geometric's `Data` works alike."""

import torch

import exporter


class Graph:
    def __init__(self, features: torch.Tensor, edges: torch.Tensor) -> None:
        self.features, self.edges = features, edges

    def adjacency(self) -> torch.Tensor:
        nodes, weights = self.features.shape[0], torch.ones(self.edges.shape[1])
        return torch.sparse_coo_tensor(self.edges, weights, (nodes, nodes), check_invariants=True)


class Network(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.own, self.neighbours = torch.nn.Linear(8, 3), torch.nn.Linear(8, 3)

    def forward(self, graph: Graph) -> torch.Tensor:
        return (self.own(graph.features) + graph.adjacency() @ self.neighbours(graph.features)).softmax(1)


def random_graph(nodes: int, edges: int) -> Graph:
    return Graph(torch.randn(nodes, 8), torch.randint(nodes, (2, edges)))


network = Network().eval()
shapes = {"graph": {"features": {0: "nodes"}, "edges": {1: "edges"}}}
exporter.export(network, (random_graph(6, 10),), "graph_network.onnx", dynamic_shapes=shapes)
larger = random_graph(500, 2000)
torch.testing.assert_close(exporter.load("graph_network.onnx")(larger), network(larger))
