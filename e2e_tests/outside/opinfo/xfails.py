"""The cases of OpInfo that Quantir refuses, by reason. Data only.

`op-a,b` stands for the cases `op-a` and `op-b`. Any sample of a case that does compile must still be right.
"""

from ...expectations import XFail


def _refused(match: str, why: str, names: str) -> dict[str, XFail]:
    xfail = XFail("compile", f"(?s)^UnsupportedError: .*({match})", why)
    entries = [name.split("-") for name in names.split()]
    return {f"{op}-{dtype}": xfail for op, dtypes in entries for dtype in dtypes.split(",")}


XFAILS = {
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
        "control flow or shapes depend",
        "`torch.export` cannot trace a sample",
        """
        linalg.lstsq-float32,float64 linalg.lstsq.grad_oriented-float32,float64 tensor_split-float32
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
        "the signs of its",
        "LAPACK chooses the signs of singular vectors and eigenvectors",
        """
        linalg.eigh-float32,float64 linalg.svd-float32,float64 pca_lowrank-float32,float64 svd-float32,float64
        svd_lowrank-float32,float64
        """,
    ),
    **_refused(
        "no rule for",
        "LDL factorizations and general eigenvalues have no rules",
        """
        linalg.eig-float32,float64 linalg.eigvals-float32,float64 linalg.ldl_factor-float32,float64
        linalg.ldl_factor_ex-float32,float64 linalg.ldl_solve-float32,float64
        """,
    ),
    **_refused(
        "no rule for",
        "Bessel functions other than I, and orthogonal polynomials, have no rules",
        """
        special.airy_ai-float32,int8,bool,float64 special.bessel_j0-float32,int8,bool,float64
        special.bessel_j1-float32,int8,bool,float64 special.bessel_y0-float32,int32,bool,float64
        special.bessel_y1-float32,int8,bool,float64 special.chebyshev_polynomial_t-float32,uint8,bool,float64
        special.chebyshev_polynomial_u-float32,int32,bool,float64
        special.chebyshev_polynomial_v-float32,int16,bool,float64
        special.chebyshev_polynomial_w-float32,uint8,bool,float64
        special.hermite_polynomial_h-float32,int64,bool,float64
        special.hermite_polynomial_he-float32,int64,bool,float64
        special.laguerre_polynomial_l-float32,int8,bool,float64
        special.legendre_polynomial_p-float32,int64,bool,float64
        special.modified_bessel_k0-float32,int16,bool,float64
        special.modified_bessel_k1-float32,int32,bool,float64
        special.scaled_modified_bessel_k0-float32,int16,bool,float64
        special.scaled_modified_bessel_k1-float32,int32,bool,float64
        special.shifted_chebyshev_polynomial_t-float32,int64,bool,float64
        special.shifted_chebyshev_polynomial_u-float32,int64,bool,float64
        special.shifted_chebyshev_polynomial_v-float32,int16,bool,float64
        special.shifted_chebyshev_polynomial_w-float32,int16,bool,float64
        special.spherical_bessel_j0-float32,uint8,bool,float64
        """,
    ),
}
