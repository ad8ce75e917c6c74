"""The network of `examples/molecules.py` in jraph and in PyTorch Geometric, on the same weights."""

import jax
import jax.numpy as jnp
import jraph
import numpy as np
import torch
import torch_geometric
from torch.nn.functional import silu

import functad as fd


def arrays(mol):
    """The features of a molecule, made once: its atoms, bonds, their ends, and the target."""
    one_hot = lambda member: np.eye(len(type(member)))[fd.ordinal(member)]
    atoms = [[*one_hot(a.element), *one_hot(a.orbitals), a.hydrogens, a.in_ring] for a in mol.atoms]
    bonds = np.float32([one_hot(bond.order) for bond in mol.bonds]).reshape(-1, 5)
    ends = np.int32([[bond.source, bond.target] for bond in mol.bonds]).reshape(-1, 2).T
    return np.float32(atoms), bonds, ends, np.float32([mol.solubility])


def jraph_graph(mol):
    atoms, bonds, (senders, receivers), y = arrays(mol)
    sizes = np.int32([len(atoms)]), np.int32([len(bonds)])
    return jraph.GraphsTuple(atoms, bonds, receivers, senders, y, *sizes)


def jraph_batch(graphs, atoms, bonds):
    """Padded to these capacities, with the one more node and graph that jraph needs."""
    return jraph.pad_with_graphs(jraph.batch_np(graphs), atoms + 1, bonds, len(graphs) + 1)


def jraph_loss(net, graph):
    dense = lambda layer, *xs: jax.nn.silu(jnp.concatenate(xs, 1) @ layer.w + layer.b)
    h = dense(net.embed, graph.nodes)
    for layer in net.rounds:
        exchange = jraph.GraphNetwork(
            lambda bond, source, _, __, p=layer: dense(p.message, source, bond),
            lambda own, _, heard, __, p=layer: own + dense(p.update, own, heard),
        )
        h = exchange(graph._replace(nodes=h, globals=None)).nodes
    count = len(graph.n_node)
    owner = jnp.repeat(jnp.arange(count), graph.n_node, total_repeat_length=len(h))
    total = jraph.segment_sum(h, owner, count, indices_are_sorted=True)
    hidden = dense(net.hidden, total / 10, total / jnp.maximum(graph.n_node, 1)[:, None])
    errors = (hidden @ net.out.w + net.out.b)[:, 0] - graph.globals
    real = jraph.get_graph_padding_mask(graph)
    return jnp.sum(real * errors**2) / real.sum()


def geometric_graph(mol):
    atoms, bonds, ends, y = map(torch.tensor, arrays(mol))
    return torch_geometric.data.Data(atoms, ends.long(), bonds, y)


def geometric_batch(graphs):
    return torch_geometric.data.Batch.from_data_list(graphs)


def _linear(dense):
    layer = torch.nn.Linear(*dense.w.shape)
    layer.weight.data = torch.tensor(np.array(dense.w).T.copy())
    layer.bias.data = torch.tensor(np.array(dense.b))
    return layer


class Exchange(torch_geometric.nn.MessagePassing):
    def __init__(self, layer):
        super().__init__(aggr="sum")
        self.send = _linear(layer.message)
        self.receive = _linear(layer.update)

    def forward(self, h, edge_index, bonds):
        heard = self.propagate(edge_index, h=h, bonds=bonds)
        return h + silu(self.receive(torch.cat([h, heard], 1)))

    def message(self, h_j, bonds):
        return silu(self.send(torch.cat([h_j, bonds], 1)))


class GeometricLoss(torch.nn.Module):
    def __init__(self, net):
        super().__init__()
        self.embed, self.hidden, self.out = map(_linear, (net.embed, net.hidden, net.out))
        self.rounds = torch.nn.ModuleList(map(Exchange, net.rounds))

    def forward(self, batch):
        h = silu(self.embed(batch.x))
        for exchange in self.rounds:
            h = exchange(h, batch.edge_index, batch.edge_attr)
        total = torch_geometric.nn.global_add_pool(h, batch.batch, batch.num_graphs)
        pooled = torch.cat([total / 10, total / batch.ptr.diff()[:, None]], 1)
        return (self.out(silu(self.hidden(pooled)))[:, 0] - batch.y).square().mean()
