import functools, time, warnings, traceback
import jax, jax.numpy as jnp, numpy as np, pytest
import jax_fmha as F
from jax_fmha._ffi import routes
from jax.sharding import PartitionSpec as P

A = F.dot_product_attention
f16, bf, f32 = jnp.float16, jnp.bfloat16, jnp.float32


def log(*a):
    with open("/tmp/trial.log", "a") as f:
        print(*a, file=f)


def case(name, fn):
    t = time.time()
    try:
        r = fn()
    except Exception as e:
        r = "EXC %s: %s @%s" % (
            type(e).__name__,
            str(e)[:260].replace("\n", " "),
            [
                f"{x.filename.split('/')[-1]}:{x.lineno}"
                for x in traceback.extract_tb(e.__traceback__)
                if "jax_fmha" in x.filename
            ][-2:],
        )
    log(f"{name} [{time.time() - t:.0f}s]", r)


d = lambda x: np.asarray(x).astype(np.float64)


def mk(B, T, S, N, K, D, dt, Dv=None, seed=0, vo=0, ko=0):
    r = np.random.default_rng(seed)
    Dv = Dv or D
    return [
        (r.normal(size=s) + o).astype(dt)
        for s, o in (((B, T, N, D), 0), ((B, S, K, D), ko), ((B, S, K, Dv), vo), ((B, T, N, Dv), 0))
    ]


def ref(
    q,
    k,
    v,
    g,
    tan=None,
    gl=None,
    temp=None,
    is_causal=False,
    query_seq_lengths=None,
    key_value_seq_lengths=None,
    local_window_size=None,
    first_query_position=0,
    alibi_slopes=None,
    bias=None,
    mask=None,
    scale=None,
    logits_soft_cap=None,
    sinks=None,
    segment_ids=None,
):
    q, k, v, g = map(d, (q, k, v, g))
    B, T, N, D = q.shape
    S, K = k.shape[1:3]
    rep = lambda x: np.repeat(d(x), N // K, 2)
    k, v = rep(k), rep(v)
    e = functools.partial(np.einsum, optimize=True)
    c = lambda x: np.reshape(x, (-1, 1, 1, 1))
    sc = D**-0.5 if scale is None else scale
    s = e("btnd,bsnd->bnts", q, k) * sc
    J = 1
    if logits_soft_cap:
        t = np.tanh(s / logits_soft_cap)
        s = t * logits_soft_cap
        J = 1 - t * t
    i = np.arange(T)[:, None]
    j = np.arange(S)
    pos = i + c(first_query_position)
    dist = abs(pos - j)
    if bias is not None:
        s = s + d(bias)
    if alibi_slopes is not None:
        s = s - d(alibi_slopes)[:, None, None] * dist
    s0 = s
    if temp is not None:
        s = s * d(temp)[:, None, None]
        J = J * d(temp)[:, None, None]
    m = np.ones(s.shape, bool)
    if is_causal:
        m &= j <= pos
    if mask is not None:
        m &= mask
    if segment_ids is not None:
        m &= (segment_ids[:, :, None] == segment_ids[:, None])[:, None]
    if query_seq_lengths is not None:
        m &= i < c(query_seq_lengths)
    if key_value_seq_lengths is not None:
        m &= j < c(key_value_seq_lengths)
    if local_window_size:
        m &= (j >= pos - local_window_size[0]) & (j <= pos + local_window_size[1])
    s = np.where(m, s, -np.inf)
    mx = s.max(-1, keepdims=True)
    mm = np.where(np.isfinite(mx), mx, 0)
    p = np.exp(s - mm)
    z = p.sum(-1, keepdims=True)
    if sinks is not None:
        z = z + np.exp(d(sinks)[:, None, None] - mm)
    p = p / np.where(z > 0, z, 1)
    o = e("bnts,bsnd->btnd", p, v)
    dp = e("btnd,bsnd->bnts", g, v)
    ds = p * (
        dp
        - (p * dp).sum(-1, keepdims=True)
        + (0 if gl is None else d(gl).transpose(0, 2, 1)[..., None])
    )
    red = lambda x: x.reshape(B, S, K, N // K, -1).sum(3)
    R = dict(
        o=o,
        mx=mx.max((2, 3)),
        dq=e("bnts,bsnd->btnd", ds * J, k) * sc,
        dk=red(e("bnts,btnd->bsnd", ds * J, q)) * sc,
        dv=red(e("bnts,btnd->bsnd", p, g)),
        da=-(ds * dist * (1 if temp is None else d(temp)[:, None, None])).sum((0, 2, 3)),
        dt=(ds * s0).sum((0, 2, 3)),
    )
    if tan:
        ts = (e("btnd,bsnd->bnts", d(tan[0]), k) + e("btnd,bsnd->bnts", q, rep(tan[1]))) * sc * J
        tl = (p * ts).sum(-1, keepdims=True)
        R["t"] = e("bnts,bsnd->btnd", p * (ts - tl), v) + e("bnts,bsnd->btnd", p, rep(tan[2]))
        R["tl"] = tl[..., 0].transpose(0, 2, 1)
    return R


def err(a, b):
    a, b = d(a), d(b)
    assert a.size == b.size, (a.shape, b.shape)
    a = a.reshape(b.shape)
    same = np.isinf(b) & (a == b)
    a, b = np.where(same, 0, a), np.where(same, 0, b)
    return np.linalg.norm(a - b) / max(np.linalg.norm(b), 1e-300)


def cmp(R, **got):
    return " ".join(f"{n}={err(x, R[n]):.1e}" for n, x in got.items())


def both(I, x, sl=None, **o):
    @jax.jit
    def f(q, k, v, g, sl):
        (out, mx), b = jax.vjp(
            lambda q, k, v, sl: A(
                q, k, v, alibi_slopes=sl, return_max_logit=True, implementation=I, **o
            ),
            q,
            k,
            v,
            sl,
        )
        return out, mx, b((g, jnp.ones_like(mx)))

    out, mx, (dq, dk, dv, da) = f(*x, sl)
    return cmp(
        ref(*x, alibi_slopes=sl, **o),
        o=out,
        mx=mx,
        dq=dq,
        dk=dk,
        dv=dv,
        **({} if sl is None else dict(da=da)),
    )


def fwd(I, x, ts=1, **o):
    r = np.random.default_rng(5)
    t = [(r.normal(size=a.shape) * ts).astype(a.dtype) for a in x[:3]]
    (out, _, mx), (to, tl, tm) = jax.jit(
        lambda x, t: jax.jvp(
            lambda *a: A(*a, return_lse=True, return_max_logit=True, implementation=I, **o), x, t
        )
    )(x[:3], t)
    assert not np.any(tm)
    return cmp(ref(*x, tan=t, **o), o=out, mx=mx, t=to, tl=tl)


SL = np.array([0.3, 0.02], np.float32)
ar = np.array


def test_a_slopes(kernels):
    I = kernels
    case(
        "sl lens/window/pos f16",
        lambda: both(
            I,
            mk(3, 70, 150, 2, 1, 32, f16),
            SL,
            query_seq_lengths=ar([70, 0, 33]),
            key_value_seq_lengths=ar([150, 9, 77]),
            first_query_position=ar([80, 0, -20]),
            local_window_size=(40, 7),
        ),
    )
    case(
        "sl far pos f16",
        lambda: both(
            I,
            mk(3, 70, 150, 2, 1, 32, f16),
            SL / 10,
            query_seq_lengths=ar([70, 0, 33]),
            key_value_seq_lengths=ar([150, 9, 77]),
            first_query_position=ar([100000, 0, -70000]),
            local_window_size=(400000, 700000),
        ),
    )
    case(
        "sl voffset f16",
        lambda: both(
            I,
            mk(3, 70, 150, 2, 1, 32, f16, vo=30),
            SL,
            query_seq_lengths=ar([70, 0, 33]),
            key_value_seq_lengths=ar([150, 9, 77]),
            first_query_position=ar([80, 0, -20]),
            local_window_size=(40, 7),
        ),
    )
    case(
        "sl f32 512",
        lambda: both(
            I,
            mk(1, 40, 70, 2, 1, 512, f32),
            SL,
            is_causal=True,
            first_query_position=30,
            sinks=ar([1.0, 2], np.float32),
        ),
    )

    def rag():
        x = mk(1, 100, 140, 2, 1, 32, f16)
        qo, ko = ar([3, 40, 40, 41, 90]), ar([0, 60, 70, 120, 130])

        def L(sl, q, k, v):
            o, mx = F.ragged_attention(
                q,
                k,
                v,
                qo,
                ko,
                alibi_slopes=sl,
                return_max_logit=True,
                is_causal=True,
                implementation=I,
            )
            return (o.astype(f32) * x[3][0]).sum(), mx

        da, mx = jax.jit(jax.grad(L, has_aux=True))(SL, *[a[0] for a in x[:3]])
        Rs = [
            ref(
                x[0][:, a:b],
                x[1][:, c:e],
                x[2][:, c:e],
                x[3][:, a:b],
                alibi_slopes=SL,
                is_causal=True,
                first_query_position=e - c - b + a,
            )
            for a, b, c, e in zip(qo, qo[1:], ko, ko[1:])
            if b > a
        ]
        return cmp(
            dict(da=sum(r["da"] for r in Rs), mx=np.max([r["mx"][0] for r in Rs], 0)), da=da, mx=mx
        )

    case("sl ragged", rag)

    def vm():
        x = mk(1, 70, 70, 2, 1, 32, f16)
        sls = np.stack([SL, -SL / 3, 0 * SL])
        gl = np.random.default_rng(1).normal(size=(1, 70, 2)).astype(f32)

        def L(sl):
            o, l, mx = A(
                *x[:3], alibi_slopes=sl, return_lse=True, return_max_logit=True, implementation=I
            )
            return (o.astype(f32) * x[3]).sum() + (l * gl).sum(), mx

        da, mx = jax.jit(jax.vmap(jax.grad(jax.checkpoint(L), has_aux=True)))(sls)
        return [cmp(ref(*x, gl=gl, alibi_slopes=s), da=a, mx=m) for s, a, m in zip(sls, da, mx)]

    case("sl vmap remat lse", vm)

    def ring():
        x = mk(1, 96, 96, 2, 1, 32, f16)
        mesh = jax.sharding.Mesh(ar(jax.devices("cpu")[:2]), ("s",))
        z = [F.to_zigzag(a, 2) for a in x]
        sp = P(None, "s")
        f = jax.shard_map(
            lambda sl, q, k, v: F.ring_attention(
                q,
                k,
                v,
                axis_name="s",
                layout="zigzag",
                is_causal=True,
                alibi_slopes=sl,
                return_max_logit=True,
                implementation=I,
            ),
            mesh=mesh,
            in_specs=(P(), sp, sp, sp),
            out_specs=(sp, P()),
        )

        def L(sl):
            o, mx = f(sl, *z[:3])
            return (o.astype(f32) * z[3]).sum(), mx

        da, mx = jax.jit(jax.grad(L, has_aux=True))(SL)
        return cmp(ref(*x, alibi_slopes=SL, is_causal=True), da=da, mx=mx)

    case("sl ring", ring)

    def tm():
        x = mk(1, 70, 90, 2, 1, 32, f16, vo=5)
        T = ar([0.5, 2], f32)

        def L(T, sl, q):
            o, mx = A(
                q,
                *x[1:3],
                alibi_slopes=sl,
                score_mod=lambda s, b, h, i, j: s * T[h],
                return_max_logit=True,
                implementation=I,
            )
            return (o.astype(f32) * x[3]).sum(), mx

        (dt, da, dq), mx = jax.jit(jax.grad(L, (0, 1, 2), has_aux=True))(T, SL, x[0])
        return cmp(ref(*x, temp=T, alibi_slopes=SL), dt=dt, da=da, dq=dq, mx=mx)

    case("temp+slopes", tm)


def test_b_short(kernels, monkeypatch):
    I = kernels
    r = np.random.default_rng(2)
    for sh, dt, o in [
        (
            (5, 49, 49, 3, 3, 32),
            f32,
            dict(
                bias=r.normal(size=(1, 3, 49, 49)).astype(f32), mask=r.random((5, 1, 49, 49)) > 0.5
            ),
        ),
        ((7, 1, 1, 4, 2, 8), f16, {}),
        (
            (9, 5, 17, 6, 2, 20),
            bf,
            dict(
                is_causal=True,
                first_query_position=ar([-2, 0, 3, 12, -9, 1, 1, 50, 2]),
                key_value_seq_lengths=ar([17, 0, 3, 9, 17, 1, 16, 4, 8]),
                scale=-0.4,
            ),
        ),
        ((3, 16, 16, 2, 1, 512), f16, dict(segment_ids=r.integers(0, 3, (3, 16)))),
        (
            (2, 70, 130, 2, 1, 264),
            f32,
            dict(logits_soft_cap=3.0, sinks=ar([1, -1], f32), local_window_size=(30, 3)),
        ),
    ]:
        x = mk(*sh, dt)
        case(f"grad {sh} {dt.__name__}", lambda: both(I, x, **o))
        case(" jvp", lambda: fwd(I, x, **o))
    for T in (16, 80):
        x = mk(2, T, T, 2, 1, 32, f16)
        case(f"jvp big tangent f16 {T}", lambda: fwd(I, x, ts=6000))
        case(f"jvp small tangent f16 {T}", lambda: fwd(I, x, ts=1e-4))
        x = mk(2, T, T, 2, 1, 32, f16, vo=30, ko=10)
        case(f"jvp offsets f16 {T}", lambda: fwd(I, x))
        case(" xla", lambda: fwd("xla", x))
    monkeypatch.setattr(routes, "_MIN_COPIED_ROWS", 1)
    monkeypatch.setattr(routes, "_MIN_COPIED_PRODUCTS", 0)
    for sq, sk, sv, sg in [
        (1, 1, 1, 1),
        (1e15, 1e-15, 1e-15, 1e15),
        (1, 1, 1e15, 1e15),
        (0, 1, 1, 1e-25),
        (1e-20, 1e-15, 1, 1),
    ]:
        x = [(a * s).astype(f32) for a, s in zip(mk(1, 70, 90, 2, 1, 32, f32), (sq, sk, sv, sg))]
        case(f"copies {sq, sk, sv, sg}", lambda: both(I, x, SL, is_causal=True))


def test_c_errors(kernels):
    I = kernels
    q, k, v, g = mk(2, 16, 16, 2, 1, 32, f32)
    ev = lambda f: jax.tree.map(lambda a: (a.shape, str(a.dtype)), jax.eval_shape(f))
    for o in (
        [
            dict(precision=p)
            for p in (
                "hi",
                "HIGHEST",
                "highest",
                3,
                True,
                1.5,
                ("high", "highest"),
                ["high", "high"],
                ("high",),
                f32,
                jax.lax.Precision.HIGH,
                "bfloat16",
                "fastest",
                "float32",
                "TF32_TF32_F32",
                "BF16_BF16_F32_X3",
                jax.lax.DotAlgorithmPreset.F32_F32_F32,
                jax.lax.DotAlgorithmPreset.DEFAULT,
                jax.lax.DotAlgorithm(f32, f32, f32),
                {},
            )
        ]
        + [dict(return_max_logit=x) for x in ("no", None, np.ones(2))]
        + [
            dict(alibi_slopes=x)
            for x in (
                True,
                0.5,
                np.ones(3),
                np.ones((2, 2)),
                ar([1, 2]),
                "a",
                np.ones(2, np.complex64),
            )
        ]
        + [dict(return_max_logit=True, return_residual=True)]
    ):
        case(str(o), lambda: ev(lambda: A(q, k, v, implementation=I, **o)))
    case("traced rml", lambda: jax.jit(A)(q, k, v, return_max_logit=True))
    case("mixed", lambda: ev(lambda: A(q, k.astype(bf), v, implementation=I)))
    w = mk(1, 4, 4, 1, 1, 520, f16)
    case("520", lambda: ev(lambda: A(*w[:3], implementation=I)))
    case("Dv520", lambda: ev(lambda: A(w[0][..., :8], w[1][..., :8], w[2], implementation=I)))
    pg = lambda **o: F.paged_attention(
        q[:, 0], k, v, ar([[0], [1]]), ar([3, 4]), implementation=I, **o
    )
    case("paged rml", lambda: ev(lambda: pg(return_max_logit=True)))
    case("paged prec", lambda: ev(lambda: pg(precision="x")))
    case("paged jvp", lambda: ev(lambda: jax.jvp(lambda s: pg(scale=s), (1.0,), (1.0,))))
    case(
        "slope tangent cuda",
        lambda: (
            jax.jit(
                lambda: jax.jvp(
                    lambda s: A(q, k, v, alibi_slopes=s, implementation=I), (SL,), (SL,)
                )
            ).lower()
            and "ok"
        ),
    )
    case(
        "2nd cuda",
        lambda: (
            jax.jit(jax.grad(jax.grad(lambda s: A(q * s, k, v, implementation=I).sum()))).lower(1.0)
            and "ok"
        ),
    )
    for sh in [(0, 4, 4), (2, 0, 4), (2, 4, 0)]:
        e = mk(*sh, 2, 1, 32, f32)
        case(
            f"empty {sh}",
            lambda: jax.jit(
                jax.grad(
                    lambda s: (lambda o, m: (o.sum(), m))(
                        *A(*e[:3], alibi_slopes=s, return_max_logit=True, implementation=I)
                    ),
                    has_aux=True,
                )
            )(SL),
        )

    def ex(f, *specs, pl=("cuda",)):
        sc = jax.export.SymbolicScope()
        return jax.export.export(
            jax.jit(f), platforms=pl, disabled_checks=F.EXPORT_DISABLED_CHECKS
        )(*[jax.ShapeDtypeStruct(jax.export.symbolic_shape(s, scope=sc), t) for s, t in specs])

    def run(dt, kind, pl):
        x = mk(2, 20, 37, 2, 1, 32, dt)

        def f(q, k, v, g, sl):
            if kind == "jvp":
                (o, mx), (t, _) = jax.jvp(
                    lambda *a: A(
                        *a, return_max_logit=True, implementation=I if pl == ("cpu",) else None
                    ),
                    (q, k, v),
                    (q, k, v),
                )
                return dict(o=o, mx=mx, t=t)
            (o, mx), b = jax.vjp(
                lambda q, sl: A(
                    q,
                    k,
                    v,
                    alibi_slopes=sl,
                    return_max_logit=True,
                    implementation=I if pl == ("cpu",) else None,
                ),
                q,
                sl,
            )
            dq, da = b((g, 0 * mx))
            return dict(o=o, mx=mx, dq=dq, da=da)

        with warnings.catch_warnings(record=True) as W:
            warnings.simplefilter("always")
            E = ex(
                f,
                ("b,t,2,32", dt),
                ("b,s,1,32", dt),
                ("b,s,1,32", dt),
                ("b,t,2,32", dt),
                ("2", f32),
                pl=pl,
            )
        return cmp(
            ref(*x, tan=x[:3], alibi_slopes=None if kind == "jvp" else SL), **E.call(*x, SL)
        ), [str(w.message)[:200] for w in W]

    for a in [(f32, "jvp", ("cpu",)), (f16, "g", ("cpu",)), (f32, "g", ("cpu", "cuda"))]:
        case(f"export {a}", lambda: run(*a))
    case(
        "export ragged",
        lambda: (
            ex(
                lambda q, o: F.ragged_attention(q, q, q, o, return_max_logit=True),
                ("t,2,512", f32),
                ("n+1", jnp.int32),
            ).out_avals
        ),
    )
    case(
        "export packed",
        lambda: (
            ex(
                lambda q: F.packed_qkv_attention(q, return_max_logit=True), ("b,t,3,2,32", f32)
            ).out_avals
        ),
    )
def test_d_more(kernels):
    I=kernels;r=np.random.default_rng(3)
    for dt in (bf,f32):
      for T in (16,128):
        for vo,ko in((0,0),(30,0),(0,10),(5,5),(30,10)):
            x=mk(2,T,T,2,1,32,dt,vo=vo,ko=ko);t=[r.normal(size=a.shape).astype(dt) for a in x[:3]];R=ref(*x,tan=t)
            case(f'jvp {dt.__name__} {T} vo{vo} ko{ko}',lambda:[f'{err(jax.jvp(f,x[:3],t)[1],R["t"]):.1e}' for f in (functools.partial(A,implementation=I),jax.nn.dot_product_attention)])
    x=mk(2,16,80,2,1,32,f16)
    case('far',lambda:both(I,x,SL,first_query_position=ar([5000,30000])))
    case('far xla',lambda:both('xla',x,SL,first_query_position=ar([5000,30000])))
    case('sl bias mask',lambda:both(I,x,SL,bias=r.normal(size=(2,1,16,80)).astype(f32),mask=r.random((2,2,16,80))>.7,logits_soft_cap=2.))
    x=mk(2,24,24,2,1,16,f32);q,k,v,g=x
    def naive(q,k,v,sl,T=1.):
        s=jnp.einsum('btnd,bsd->bnts',q,k[:,:,0])/4;i=jnp.arange(24);s=(s-sl[:,None,None]*abs(i[:,None]-i))*T
        return jnp.einsum('bnts,bsd->btnd',jax.nn.softmax(jnp.where(i[:,None]>=i,s,-1e30)),v[:,:,0])
    ours=lambda im:(lambda q,k,v,sl:A(q,k,v,alibi_slopes=sl,is_causal=True,return_max_logit=True,implementation=im)[0])
    sg=jax.lax.stop_gradient
    def mean(f):
        def L(w):
            u,du=jax.jvp(lambda z:f(z*w[0],k*w[1],v+z[:,:,:1],w),(q,),(g,));return ((u-sg(du))**2).sum()
        return jax.grad(L)(jnp.array(SL))
    def rof(f): return jax.grad(lambda w:(jax.jvp(lambda z:f(z*w[0],k*w[1],v,w),(q,),(g,))[1]**2).sum())(jnp.array(SL))
    S=lambda f:lambda w:(f(q*w[0],k+w[1],v*w[1],w)**2*g).sum()
    hes=lambda f:jax.hessian(jax.checkpoint(S(f)))(jnp.array(SL))
    third=lambda f:jax.jacrev(jax.jacfwd(jax.grad(S(f))))(jnp.array(SL))
    lin=lambda f:jax.linearize(lambda z:f(z,k,v,SL),q)[1](g)
    tr=lambda f:jax.linear_transpose(lambda t:jax.jvp(lambda z:f(z,k,v,SL),(q,),(t,))[1],q)(g)[0]
    jf=lambda f:jax.jacfwd(lambda w:f(q*w[0],k,v*w[1],SL))(jnp.array(SL))
    scan=lambda f:jax.jvp(lambda z:jax.lax.scan(lambda c,_:(jax.checkpoint(f)(c,k,v,SL),None),z,None,length=2)[0],(q,),(g,))[1]
    def mscan(f):
        def L(w):
            u,du=jax.jvp(lambda z:jax.lax.scan(lambda c,_:(jax.checkpoint(f)(c*w[0],k,v,SL),None),z,None,length=2)[0],(q,),(g,));return ((u-sg(du))**2).sum()
        return jax.grad(L)(jnp.array(SL))
    def mjit(f):
        def L(w):
            u,du=jax.jvp(jax.jit(lambda z:f(z*w[0],k,v,SL)),(q,),(g,));return ((u-sg(du))**2).sum()
        return jax.grad(L)(jnp.array(SL))
    for n,h,im in[('meanflow',mean,I),('rof',rof,None),('hes',hes,None),('third',third,None),('lin',lin,I),('transpose',tr,I),('jacfwd',jf,I),('scan',scan,I),('mscan',mscan,I),('mjit',mjit,I)]:
        case(n,lambda:err(jax.jit(lambda:h(ours(im)))(),jax.jit(lambda:h(naive))()))
    case('eager meanflow',lambda:err(mean(ours(I)),jax.jit(lambda:mean(naive))()))
    case('eager lin',lambda:err(lin(ours(I)),jax.jit(lambda:lin(naive))()))
    for T in(20,70):
        y=mk(2,T,T,2,1,16,f32)
        def dr(im): return jax.jvp(lambda *a:A(*a,dropout_rate=.3,dropout_rng=jax.random.key(1),implementation=im),y[:3],y[:3])[1]
        case('dropout jvp',lambda:err(dr(I),dr('xla')))
        def nan():
            z=[a.copy() for a in y];z[1][1,9:]=np.nan;z[2][1,9:]=np.inf
            (o,m),(t,_)=jax.jvp(lambda *a:A(*a,key_value_seq_lengths=ar([T,9]),return_max_logit=True,implementation=I),z[:3],z[:3]);return cmp(ref(*y,tan=y[:3],key_value_seq_lengths=ar([T,9])),o=o,mx=m,t=t)
        case('nan pad jvp',nan)
        z=y[0].copy();z[0,3,0,0]=np.nan
        case('nan maxlogit',lambda:[np.asarray(A(z,*y[1:3],return_max_logit=True,implementation=im)[1]).tolist() for im in(I,'xla')])
        case('-1e9 maxlogit',lambda:[np.asarray(A(*y[:3],bias=np.full((1,2,1,T),[[[-1e9]],[[np.finfo(f32).min]]],f32),return_max_logit=True,implementation=im)[1][0]).tolist() for im in(I,'xla')])
    w=mk(1,4,4,1,1,520,f16);case('520',lambda:A(*w[:3],implementation=I).shape)
    for dt in(f32,bf):
        y=mk(2,3,48,4,1,512,dt);L=ar([48,19])
        case('paged512',lambda:cmp(ref(*y,is_causal=True,key_value_seq_lengths=L,first_query_position=L-3),o=F.paged_attention(y[0],y[1].reshape(6,16,1,512),y[2].reshape(6,16,1,512),np.arange(6).reshape(2,3),L,implementation=I)))
    y=mk(1,70,70,2,1,392,bf,Dv=512)
    def rg():
        f=lambda *a:F.ragged_attention(*a,ar([0,5,70]),implementation=I);z=[a[0] for a in y[:3]];o,b=jax.vjp(f,*z);dq,dk,dv=b(y[3][0])
        return cmp(ref(*y,tan=y[:3],segment_ids=(np.arange(70)>4)[None]),o=o,dq=dq,dk=dk,dv=dv,t=jax.jvp(f,z,z)[1])
    case('ragged512',rg)
def test_e_flax_mesh(kernels):
    I=kernels
    from flax import nnx,linen
    from jax_fmha.flax import attention_fn,MultiHeadAttention
    x=np.random.default_rng(0).normal(size=(2,20,32)).astype(f32);af=functools.partial(attention_fn,implementation=I)
    def ln(**o):
        a,b=linen.MultiHeadDotProductAttention(2,attention_fn=af,**o),linen.MultiHeadDotProductAttention(2,**o);p=b.init(jax.random.key(0),x);m=linen.make_causal_mask(x[...,0])
        return err(*[jax.jit(lambda x:jax.jvp(lambda x:l.apply(p,x,mask=m),(x,),(x,))[1]+jax.grad(lambda x:(l.apply(p,x,mask=m)**2).sum())(x))(x) for l in(a,b)])
    for o in({},dict(precision='highest'),dict(precision=jax.lax.Precision.HIGH),dict(force_fp32_for_softmax=True)):case(f'linen {o}',lambda:ln(**o))
    def nx(**o):
        a,b=MultiHeadAttention(2,32,decode=True,implementation=I,rngs=nnx.Rngs(0),**o),nnx.MultiHeadAttention(2,32,decode=False,rngs=nnx.Rngs(0),**o);a.init_cache((2,24,32))
        return err(jnp.concatenate([a(x[:,:19]),a(x[:,19:])],1),b(x,mask=nnx.make_causal_mask(x[...,0])))
    case('nnx',nx);case('nnx hi',lambda:nx(precision='highest'))
    y=mk(2,40,40,4,2,16,f16);sl=np.tile(SL,2)*ar([1,1,2,3],f32);R=ref(*y,alibi_slopes=sl)
    for ty in('Auto','Explicit','map'):
        def m():
            mesh=jax.make_mesh((2,2),('b','h'),axis_types=(getattr(jax.sharding.AxisType,ty.replace('map','Explicit')),)*2,devices=jax.devices('cpu')[:4]);sp=P('b',None,'h')
            with jax.set_mesh(mesh):
                z=[jax.device_put(a,sp) for a in y];s=jax.device_put(sl,P('h'));f=lambda s,*a:A(*a,alibi_slopes=s,return_max_logit=True,implementation=I)
                if ty=='map':f=jax.shard_map(f,in_specs=(P('h'),sp,sp,sp),out_specs=(sp,P('b','h')))
                def L(s,z):
                    o,mx=f(s,*z[:3]);return (o.astype(f32)*z[3]).sum(),mx
                da,mx=jax.jit(jax.grad(L,has_aux=True))(s,z)
            return cmp(R,da=da,mx=mx)
        case(ty,m)
    def rj():
        z=[a.reshape(2,2,20,*a.shape[2:]) for a in y[:3]]
        f=jax.vmap(lambda *a:F.ring_attention(*a,axis_name='s',is_causal=True,local_window_size=(9,0),return_max_logit=True,implementation=I),1,(1,None),axis_name='s')
        (o,mx),(t,_)=jax.jit(lambda z:jax.jvp(f,z,z))(z);return cmp(ref(*y,tan=y[:3],is_causal=True,local_window_size=(9,0)),o=o,mx=mx,t=t)
    case('ring jvp',rj)
    def pk():
        z=mk(2,20,20,2,2,16,f32);p=np.stack(z[:3],2);(o,mx),(t,_)=jax.jvp(lambda p:F.packed_qkv_attention(p,return_max_logit=True,implementation=I),(p,),(p,));return cmp(ref(*z,tan=z[:3]),o=o,mx=mx,t=t)
    case('packed',pk)
    def ctx():
        z=mk(2,20,20,2,2,16,f32);f=jax.jit(lambda:A(*z[:3],implementation=I));f()
        with jax.default_matmul_precision('highest'):return cmp(ref(*z),o=f())
    case('ctx',ctx)
    def smod():
        z=mk(1,70,90,2,1,32,bf,vo=5)
        da=jax.jit(jax.grad(lambda s:(A(*z[:3],score_mod=lambda c,b,h,i,j:c-s[h]*abs(i-j),implementation=I).astype(f32)*z[3]).sum()))(jnp.array(SL));return cmp(ref(*z,alibi_slopes=SL),da=da)
    case('score_mod slopes',smod)
