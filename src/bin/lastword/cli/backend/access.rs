//! The operations on users and on the access control list.

use hyper::Method;

use super::Backend::{self, Local, Remote};
use crate::client::escape;
use crate::model::{AclList, NewPassword, NewUser, UserList};
use crate::process::failure::Result;

impl Backend {
    pub fn users(&self) -> Result<UserList> {
        match self {
            Local(service) => Ok(service.users.list()?),
            Remote(client) => Ok(client.request(Method::GET, "/v1/users").fetch()?),
        }
    }

    pub fn add_user(&self, name: &str, user: &NewUser) -> Result {
        match self {
            Local(service) => Ok(service.users.add(name, user)?),
            Remote(client) => Ok(client.request(Method::PUT, user_path(name)).json(user).run()?),
        }
    }

    pub fn set_password(&self, name: &str, new: &NewPassword) -> Result {
        match self {
            Local(service) => Ok(service.users.set_password(name, &new.password)?),
            Remote(client) => {
                Ok(client.request(Method::PUT, user_path(name) + "/password").json(new).run()?)
            }
        }
    }

    pub fn remove_user(&self, name: &str) -> Result {
        match self {
            Local(service) => Ok(service.users.remove(name)?),
            Remote(client) => Ok(client.request(Method::DELETE, user_path(name)).run()?),
        }
    }

    pub fn acls(&self) -> Result<AclList> {
        match self {
            Local(service) => Ok(service.acls.list()?),
            Remote(client) => Ok(client.request(Method::GET, "/v1/acls").fetch()?),
        }
    }

    pub fn add_acls(&self, list: AclList) -> Result {
        match self {
            Local(service) => Ok(service.acls.add(list.acls)?),
            Remote(client) => Ok(client.request(Method::POST, "/v1/acls").json(&list).run()?),
        }
    }

    pub fn remove_acls(&self, list: AclList) -> Result {
        match self {
            Local(service) => Ok(service.acls.remove(list.acls)?),
            Remote(client) => {
                Ok(client.request(Method::POST, "/v1/acls/remove").json(&list).run()?)
            }
        }
    }
}

fn user_path(name: &str) -> String {
    format!("/v1/users/{}", escape(name))
}
