"""Every covariance straight from its definition, with whole matrices and no shortcuts."""

import numpy as np
from scipy.special import expit


def fit(x, y, w, logistic):
    """The coefficients, and each row's gradient and curvature."""
    beta = np.zeros(x.shape[1])
    for _ in range(50 if logistic else 2):
        mean = expit(x @ beta) if logistic else x @ beta
        gradient, curvature = w * (mean - y), w * (mean * (1 - mean) if logistic else 1)
        beta = beta - np.linalg.solve(x.T * curvature @ x, x.T @ gradient)
    return beta, gradient, curvature


def _root_inverse(matrix):
    values, vectors = np.linalg.eigh(matrix)
    return vectors * np.where(values > 1e-10 * values.max(), np.abs(values), np.inf) ** -0.5 @ vectors.T


def _blocks(name, hat, variances, members, rank):
    """For each unit, the matrix that adjusts its residuals, on the scale where errors have equal variance."""
    n, leverage = len(hat), hat.diagonal()
    for rows in members:
        residual_maker = np.eye(len(rows)) - hat[np.ix_(rows, rows)]
        ratio = n * leverage[rows[0]] / rank
        if name in ("calibrated", "HC3", "CR3"):
            yield np.linalg.pinv(residual_maker, 1e-9, hermitian=True)
        elif name in ("HC2", "CR2"):
            variance = np.diag(variances[rows])
            yield variance @ _root_inverse(variance @ residual_maker @ variance)
        elif name == "HC4":
            yield residual_maker ** (-min(4, ratio) / 2)
        elif name == "HC5":
            yield residual_maker ** (-min(ratio, max(4, 0.7 * n * leverage.max() / rank)) / 4)
        else:
            yield np.eye(len(rows))


def robust(name, x, gradient, curvature, clusters=None, contrasts=None, least_squares=True, weights=1.0):
    """The covariance matrix of the contrasts, and each one's Satterthwaite df."""
    n, p = x.shape
    contrasts = np.eye(p) if contrasts is None else contrasts
    u = x * np.sqrt(curvature)[:, None]
    bread = np.linalg.inv(u.T @ u)
    hat, residuals = u @ bread @ u.T, gradient / np.sqrt(curvature)
    labels = np.arange(n) if clusters is None else np.asarray(clusters)
    members = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    variances = (1 if least_squares else curvature / weights) / (weights * np.ones(n))
    loadings = u @ bread @ contrasts.T
    for rows, block in zip(members, _blocks(name, hat, variances, members, p), strict=True):
        loadings[rows] = block @ loadings[rows]
    indicator = labels[:, None] == np.unique(labels)
    deviations = indicator.T @ (residuals[:, None] * loadings)
    scales, df, units = np.ones(len(contrasts)), [], len(members)
    for j, c in enumerate(contrasts):
        unit_loadings = indicator * loadings[:, [j]]
        q = unit_loadings.T @ unit_loadings - (unit_loadings.T @ u) @ bread @ (u.T @ unit_loadings)
        df.append(np.trace(q) ** 2 / (q * q).sum())
        scales[j] = c @ bread @ c / np.trace(q) if name == "calibrated" else 1
    scales *= n / (n - p) if name == "HC1" else 1
    scales *= units / (units - 1) * ((n - 1) / (n - p) if least_squares else 1) if name == "CR1" else 1
    return deviations.T @ deviations * np.sqrt(np.outer(scales, scales)), np.array(df)


def calibrated(scores, hessians, c):
    """The manual's formula, word for word: the standard error and df of cᵀθ from each unit's score and Hessian."""
    total = hessians.sum(axis=0)
    v = np.array([np.linalg.pinv(total - unit_hessian, 1e-11) @ c for unit_hessian in hessians])
    b = np.einsum("gij,gj->gi", hessians, v)
    q = np.diag(np.einsum("gi,gi->g", v, b)) - b @ np.linalg.solve(total, b.T)
    variance = (np.einsum("gi,gi->g", v, scores) ** 2).sum() * (c @ np.linalg.solve(total, c)) / np.trace(q)
    return np.sqrt(variance), np.trace(q) ** 2 / (q * q).sum()
