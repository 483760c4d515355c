import torch

from openstl_llmdiff.engine.muon import ConvMuon


def test_a_kernel_moves_along_the_singular_vectors_of_its_gradient():
    torch.manual_seed(0)
    kernel = torch.nn.Parameter(torch.zeros(16, 4, 3, 3))
    kernel.grad = torch.randn_like(kernel) * torch.linspace(0.1, 1, 16).view(-1, 1, 1, 1)
    ConvMuon([kernel], lr=1).step()
    left, _, right = torch.linalg.svd(kernel.grad.flatten(1), full_matrices=False)
    assert torch.cosine_similarity(-kernel.flatten(), (left @ right).flatten(), dim=0) > 0.97
    assert 0.15 < kernel.square().mean().sqrt() < 0.25


def test_other_weights_follow_adam():
    torch.manual_seed(0)
    ours, theirs = (torch.nn.Parameter(torch.ones(7, 4, 1, 1)) for _ in range(2))
    optimisers = ConvMuon([ours], lr=0.2, adam_share=0.5), torch.optim.Adam([theirs], 0.1, (0.9, 0.99))
    for _ in range(3):
        ours.grad = theirs.grad = torch.randn_like(ours)
        for optimiser in optimisers:
            optimiser.step()
    torch.testing.assert_close(ours, theirs)
