"""The cases of OpInfo that Quantir refuses, by reason. Data only.

`op-a,b` stands for the cases `op-a` and `op-b`. Any sample of a case that does compile must still be right.
"""

from e2e_tests.expectations import XFail


def _refused(match: str, why: str, names: str) -> dict[str, XFail]:
    xfail = XFail("compile", f"(?s)^UnsupportedError: .*({match})", why)
    entries = [name.split("-") for name in names.split()]
    return {f"{op}-{dtype}": xfail for op, dtypes in entries for dtype in dtypes.split(",")}


XFAILS = {
    **_refused(
        "draws random numbers|drops values at random",
        "the result is random",
        """
        bernoulli-float32,float64 cauchy-float32,float64 exponential-float32,float16
        geometric-float32,int16,bfloat16 log_normal-float32,bfloat16 multinomial-float32,bfloat16
        nn.functional.dropout-float32 nn.functional.fractional_max_pool3d-float32,float64
        nn.functional.rrelu-float32,float64 normal-float32,float64 normal.in_place-float32,float16
        normal.number_mean-float32,float64 pca_lowrank-float32,float64 rand_like-float32,bfloat16
        randint-float32,uint8,float64 randint_like-float32,uint8,float64 randn-float32,float64
        randn_like-float32,float64 svd_lowrank-float32,float64 uniform-float32,float64
        """,
    ),
    **_refused(
        "complex[0-9]+ tensors|no rule for aten._fft_",
        "complex tensors and Fourier transforms are not supported",
        """
        cdouble-float32,int32,bool,float16 cfloat-float32,uint8,bool,float64 chalf-float32,int64,bool,float64
        complex-float32,float16 fft.fft-float32,uint8,bool,float64 fft.fft2-float32,int16,bool,float64
        fft.fftn-float32,int8,bool,float64 fft.hfft-float32,int32,bool,float64
        fft.hfft2-float32,int64,bool,float64 fft.hfftn-float32,uint8,bool,float64
        fft.ifft-float32,uint8,bool,float64 fft.ifft2-float32,int32,bool,float64
        fft.ifftn-float32,int64,bool,float64 fft.ihfft-float32,int64,bool,float64
        fft.ihfft2-float32,uint8,bool,float64 fft.ihfftn-float32,int16,bool,float64
        fft.irfft-float32,int8,bool,float64 fft.irfft2-float32,int16,bool,float64
        fft.irfftn-float32,uint8,bool,float64 fft.rfft-float32,int16,bool,float64
        fft.rfft2-float32,int16,bool,float64 fft.rfftn-float32,int16,bool,float64 polar-float32,float64
        stft-float32,float64
        """,
    ),
    **_refused(
        "no rule for",
        "the result is complex",
        """
        view_as_complex-float32,float64
        """,
    ),
    **_refused(
        "no rule for",
        "sparse tensors are not supported",
        """
        sparse.mm.reduce-float32,bfloat16 sparse.sampled_addmm-float32,float64
        to_sparse-float32,int8,bool,bfloat16
        """,
    ),
    **_refused(
        "uint64 tensors",
        "uint64 tensors are not supported",
        """
        hash_tensor-float32,int32,bool,float16
        """,
    ),
    **_refused(
        "size of its result|control flow or shapes depend|needs a number",
        "a shape or a branch depends on the values in a tensor",
        """
        __getitem__-float32,bool allclose-float32,float64 argwhere-float32,int32,bool,float64 bincount-int8
        combinations-float32,int64,bool,float64 corrcoef-float32,uint8,float64 cov-float32,int16,bfloat16
        equal-float32,uint8,bool,float64 index_put-float32,int32,bool,float64 linalg.lstsq-float32,float64
        linalg.lstsq.grad_oriented-float32,float64 masked_select-float32,int32,bool,float16
        narrow-float32,bool,bfloat16 nn.functional.ctc_loss-float32,float64
        nn.functional.gaussian_nll_loss-float32,float16 nn.functional.one_hot-int64
        nonzero-float32,int32,bool,float64 repeat_interleave-float32,int16,bool,bfloat16
        tensor_split-float32,int64,bool,float16 unique-float32,int16,bool,bfloat16
        unique_consecutive-float32,uint8,bool,float64
        """,
    ),
    **_refused(
        "writes to the input|updates its running statistics",
        "the op updates state, which a compiled model does not keep",
        """
        _batch_norm_with_update-float32,float64 _native_batch_norm_legit-float32,float64
        native_batch_norm-float32,float16 nn.functional.batch_norm-float32,float64
        nn.functional.instance_norm-float32,float64
        """,
    ),
    **_refused(
        "addresses the storage",
        "the op reads storage outside the view that it is given",
        """
        as_strided.partial_views-float32,int8,bool,float64
        """,
    ),
    **_refused(
        "convolves integer tensors",
        "integer convolutions are formed from quantized ones only",
        """
        nn.functional.conv1d-int64 nn.functional.conv2d-int64 nn.functional.conv3d-int64
        nn.functional.conv_transpose1d-int64 nn.functional.conv_transpose2d-int64
        nn.functional.conv_transpose3d-int64
        """,
    ),
    **_refused(
        "has no functional form",
        "PyTorch's spelling of the op reshapes a tensor in place",
        """
        nanquantile-float32,float64 quantile-float32,float64
        """,
    ),
    **_refused(
        "no rule for",
        "matrix factorizations and solvers need real loops",
        """
        cholesky-float32,float64 cholesky_inverse-float32,float64 cholesky_solve-float32,float64
        geqrf-float32,float64 linalg.cholesky-float32,float64 linalg.cholesky_ex-float32,float64
        linalg.cond-float32,float64 linalg.det-float32,float64 linalg.eig-float32,float64
        linalg.eigh-float32,float64 linalg.eigvals-float32,float64 linalg.eigvalsh-float32,float64
        linalg.householder_product-float32,float64 linalg.inv-float32,float64 linalg.inv_ex-float32,float64
        linalg.ldl_factor-float32,float64 linalg.ldl_factor_ex-float32,float64
        linalg.ldl_solve-float32,float64 linalg.lu-float32,float64 linalg.lu_factor-float32,float64
        linalg.lu_factor_ex-float32,float64 linalg.lu_solve-float32,float64 linalg.matrix_norm-float32
        linalg.matrix_power-float32,float64 linalg.matrix_rank-float32,float64
        linalg.matrix_rank.hermitian-float32,float64 linalg.norm-float32
        linalg.norm.subgradients_at_zero-float32 linalg.pinv-float32,float64
        linalg.pinv.hermitian-float32,float64 linalg.pinv.singular-float32,float64 linalg.qr-float32,float64
        linalg.slogdet-float32,float64 linalg.solve-float32,float64 linalg.solve_ex-float32,float64
        linalg.solve_triangular-float32,float64 linalg.svd-float32,float64 linalg.svdvals-float32,float64
        linalg.tensorinv-float32,float64 linalg.tensorsolve-float32,float64 logdet-float32,float64
        lu-float32,float64 lu_solve-float32,float64 lu_unpack-float32,float64 matrix_exp-float32,bfloat16
        norm.nuc-float32,float64 ormqr-float32,float64 pinverse-float32,float64 qr-float32,float64
        svd-float32,float64 triangular_solve-float32,float64
        """,
    ),
    **_refused(
        "no rule for",
        "gamma and Bessel functions and orthogonal polynomials have no rules",
        """
        digamma-float32,int64,bool,float16 i0-float32,int64,bool,float16 igamma-float32,bfloat16
        igammac-float32,float64 lgamma-float32,int8,bool,bfloat16 mvlgamma.mvlgamma_p_1-float32,int32,float64
        mvlgamma.mvlgamma_p_3-float32,int16,bfloat16 mvlgamma.mvlgamma_p_5-float32,int8,bfloat16
        polygamma.polygamma_n_0-float32,uint8,bool,float64 polygamma.polygamma_n_1-float32,int64,bool,bfloat16
        polygamma.polygamma_n_2-float32,int32,bool,bfloat16 polygamma.polygamma_n_3-float32,int16,bool,float64
        polygamma.polygamma_n_4-float32,int32,bool,bfloat16 special.airy_ai-float32,int8,bool,float64
        special.bessel_j0-float32,int8,bool,float64 special.bessel_j1-float32,int8,bool,float64
        special.bessel_y0-float32,int32,bool,float64 special.bessel_y1-float32,int8,bool,float64
        special.chebyshev_polynomial_t-float32,uint8,bool,float64
        special.chebyshev_polynomial_u-float32,int32,bool,float64
        special.chebyshev_polynomial_v-float32,int16,bool,float64
        special.chebyshev_polynomial_w-float32,uint8,bool,float64
        special.hermite_polynomial_h-float32,int64,bool,float64
        special.hermite_polynomial_he-float32,int64,bool,float64 special.i0e-float32,int32,bool,float64
        special.i1-float32,int8,bool,bfloat16 special.i1e-float32,int32,bool,float16
        special.laguerre_polynomial_l-float32,int8,bool,float64
        special.legendre_polynomial_p-float32,int64,bool,float64
        special.modified_bessel_i0-float32,int16,bool,float64
        special.modified_bessel_i1-float32,int8,bool,float64
        special.modified_bessel_k0-float32,int16,bool,float64
        special.modified_bessel_k1-float32,int32,bool,float64
        special.polygamma.special_polygamma_n_0-float32,int16,bool,bfloat16
        special.scaled_modified_bessel_k0-float32,int16,bool,float64
        special.scaled_modified_bessel_k1-float32,int32,bool,float64
        special.shifted_chebyshev_polynomial_t-float32,int64,bool,float64
        special.shifted_chebyshev_polynomial_u-float32,int64,bool,float64
        special.shifted_chebyshev_polynomial_v-float32,int16,bool,float64
        special.shifted_chebyshev_polynomial_w-float32,int16,bool,float64
        special.spherical_bessel_j0-float32,uint8,bool,float64 special.zeta-float32,int64,bool,float64
        """,
    ),
    **_refused(
        "no rule for",
        "Euclid's algorithm needs a real loop",
        """
        gcd-int16 lcm-uint8
        """,
    ),
    **_refused(
        "no rule for",
        "`max_norm` rescales the table in place",
        """
        nn.functional.embedding-float32,bfloat16 nn.functional.embedding_bag-float32
        """,
    ),
    **_refused(
        "no rule for",
        "the op has no rule",
        """
        _segment_reduce.lengths-float32,bfloat16 _segment_reduce.offsets-float32,bfloat16
        _upsample_bilinear2d_aa-float32,uint8,float64 grid_sampler_3d-float32,float16 histc-float32,float16
        histogram-float32,float64 histogramdd-float32,float64
        nn.functional.fractional_max_pool2d-float32,float64 nn.functional.grid_sample-float32,float16
        nn.functional.linear_cross_entropy.chunked-float32,bfloat16
        nn.functional.linear_cross_entropy.chunked_none-float32 nonzero_static-float32,uint8,bool,float64
        resize_as_-float32,int32,bool,float64
        """,
    ),
}
