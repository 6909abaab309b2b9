//! Users, and the access control list.

use axum::Extension;
use axum::http::StatusCode;
use utoipa_axum::routes;

use super::Caller;
use crate::model::{AclList, NewPassword, NewUser, UserList};
use crate::server::http::Result;
use crate::server::http::extract::{Json, Name, NoQuery};
use crate::server::http::openapi::Described;

pub fn routes() -> Described {
    Described::new()
        .routes(routes!(list_users))
        .routes(routes!(add_user, remove_user))
        .routes(routes!(set_password))
        .routes(routes!(list_acls, add_acls))
        .routes(routes!(remove_acls))
}

/// List the users
#[utoipa::path(get, path = "/v1/users", tag = "access",
    responses((status = 200, description = "The users.", body = UserList)))]
async fn list_users(Extension(app): Caller, _: NoQuery) -> Result {
    app.report(|service| service.users.list()).await
}

/// Add a user
///
/// From the first user on, the server demands one of every client.
#[utoipa::path(put, path = "/v1/users/{user}", tag = "access", request_body = NewUser,
    responses((status = 201, description = "It is added.")))]
async fn add_user(
    Extension(app): Caller,
    Name(name): Name,
    _: NoQuery,
    Json(user): Json<NewUser>,
) -> Result {
    app.change(StatusCode::CREATED, move |service| service.users.add(&name, &user)).await
}

/// Remove a user and its permissions, and end its connections
#[utoipa::path(delete, path = "/v1/users/{user}", tag = "access",
    responses((status = 204, description = "It is removed.")))]
async fn remove_user(Extension(app): Caller, Name(name): Name, _: NoQuery) -> Result {
    app.change(StatusCode::NO_CONTENT, move |service| service.users.remove(&name)).await
}

/// Change a user's password, and end its connections
#[utoipa::path(put, path = "/v1/users/{user}/password", tag = "access", request_body = NewPassword,
    responses((status = 204, description = "It is changed.")))]
async fn set_password(
    Extension(app): Caller,
    Name(name): Name,
    _: NoQuery,
    Json(new): Json<NewPassword>,
) -> Result {
    app.change(StatusCode::NO_CONTENT, move |it| it.users.set_password(&name, &new.password)).await
}

/// List the entries of the access control list
#[utoipa::path(get, path = "/v1/acls", tag = "access",
    responses((status = 200, description = "The entries.", body = AclList)))]
async fn list_acls(Extension(app): Caller, _: NoQuery) -> Result {
    app.report(|service| service.acls.list()).await
}

/// Add entries, all or none
#[utoipa::path(post, path = "/v1/acls", tag = "access", request_body = AclList,
    responses((status = 204, description = "They are in force.")))]
async fn add_acls(Extension(app): Caller, _: NoQuery, Json(list): Json<AclList>) -> Result {
    app.change(StatusCode::NO_CONTENT, move |service| service.acls.add(list.acls)).await
}

/// Remove entries, all or none
///
/// Each must be given as it is listed.
#[utoipa::path(post, path = "/v1/acls/remove", tag = "access", request_body = AclList,
    responses((status = 204, description = "They are no longer in force.")))]
async fn remove_acls(Extension(app): Caller, _: NoQuery, Json(list): Json<AclList>) -> Result {
    app.change(StatusCode::NO_CONTENT, move |service| service.acls.remove(list.acls)).await
}
